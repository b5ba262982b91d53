"""Running a model: the host's state, the engines, and generation."""
