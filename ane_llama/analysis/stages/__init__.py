"""The stages of `verify`. Each takes a `Subject`, and returns its figures or raises an outcome."""
