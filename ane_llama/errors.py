"""The errors that reach users. Each message names the cause and the way out.

A message writes an option as `top_p`, or with a value as `dtype=fp32`. The command layer spells
those as flags.
"""


class AneLlamaError(Exception):
    """Bad input: a file, a flag or an argument that cannot be used."""

    exit_status = 2


class NumericalError(AneLlamaError):
    """The model computed an overflow or a NaN."""

    exit_status = 1


class BrokenExport(AneLlamaError):
    """An export failed its own checks, and was not written."""

    exit_status = 1


class TooLong(AneLlamaError):
    """A prompt that leaves no room within `max_seq_length`."""
