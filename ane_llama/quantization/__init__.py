"""Choosing the integers and scales. docs/quantization.md explains the method."""
