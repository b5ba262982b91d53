"""Read the Core ML programs inside a .pte, and run them in torch on any system."""
