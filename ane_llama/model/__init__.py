"""The network: its weights, a plain form for calibration, and the static form that is exported."""
