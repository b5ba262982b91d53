"""Checks and measurements. Each returns data, and prints nothing."""
