"""Files that we write: checked before the work begins, and replaced only once complete."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ane_llama.errors import AneLlamaError


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise AneLlamaError(f"the folder {path.parent} does not exist. Create it, or choose another output.")
    if path.is_dir():
        raise AneLlamaError(f"{path} is a folder. Give the name of a file.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise AneLlamaError(f"cannot write in {path.parent}: {error.strerror}. Choose another folder.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file beside the target, renamed over it on success, so that a failure leaves an earlier one whole."""
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise AneLlamaError(f"cannot write {path}: {error.strerror}. Check the disk's free space.") from error
    finally:
        partial.unlink(missing_ok=True)
