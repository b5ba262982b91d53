"""The architecture, its weights, and the static and reference networks."""
