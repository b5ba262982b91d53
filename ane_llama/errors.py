"""The errors that reach users. Each message names the cause and the way out."""


class AneLlamaError(Exception):
    """Bad input: a file, a flag or an argument that cannot be used. Exit status 2."""


class NumericalError(AneLlamaError):
    """The model computed an overflow or a NaN. Exit status 1."""
