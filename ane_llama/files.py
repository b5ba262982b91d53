"""The user's files: read them, say why one cannot be used, and write ours whole or not at all."""

import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any

from ane_llama.errors import AneLlamaError

CUT_OFF = "it is damaged or cut off; download or copy it again"
_ENCODING = "utf-8-sig"  # UTF-8, with or without the byte order mark that Windows writes


@contextmanager
def reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise AneLlamaError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_bytes(path: Path, limit: int = -1) -> bytes:
    with reading(path) as file:
        return file.read(limit)


def matching(folder: Path, pattern: str) -> list[Path]:
    """The files of a folder that fit a pattern, in any case, as on a Mac."""
    return sorted(
        file
        for file in folder.glob("*")
        if fnmatch(file.name.lower(), pattern.lower()) and file.is_file()
    )


def named(folder: Path, name: str) -> Path | None:
    if (folder / name).exists():
        return folder / name
    return next(iter(matching(folder, name)), None)


def decode_text(data: bytes, name: str | Path) -> str:
    try:
        return data.decode(_ENCODING)
    except UnicodeDecodeError as error:
        raise _not_utf8(name) from error


@contextmanager
def reading_text(path: Path) -> Iterator[IO[str]]:
    """`decode_text` as a stream, for a corpus that need not be read to its end."""
    try:
        with reading(path) as file, io.TextIOWrapper(file, _ENCODING) as text:
            yield text
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error


def _not_utf8(name: str | Path) -> AneLlamaError:
    return AneLlamaError(f"{name} is not UTF-8 text. Save it as UTF-8.")


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def parse_json(data: bytes, name: str | Path) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key, value in pairs:
            if value is not values[key] and value != values[key]:  # NaN differs from itself
                raise AneLlamaError(
                    f'{name} gives "{key}" twice, as {value} and {values[key]}. Remove one.'
                )
        return values

    try:
        values = json.loads(data, object_pairs_hook=unambiguous)
    except RecursionError as error:
        raise AneLlamaError(
            f"{name} is nested too deeply to be a model's file. Give the model's own."
        ) from error
    except ValueError as error:
        refuse_failed_download(data, name)
        raise AneLlamaError(
            f"{name} is not valid JSON ({error}). Correct it, or download it again if it is "
            "cut off."
        ) from error
    if not isinstance(values, dict):
        raise AneLlamaError(f"{name} must hold one JSON object, in braces.")
    return values


def refuse_failed_download(data: bytes, name: str | Path) -> None:
    """For a model's file that did not parse: name the cause, if the start of `data` shows it."""
    start = data[:256].lstrip().lower()
    if not data or data.isspace():
        raise AneLlamaError(f"{name} is empty. If it was downloaded, download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise AneLlamaError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
        )
    if start.startswith((b"<!doctype html", b"<html")):
        raise AneLlamaError(
            f"{name} is a web page (HTML). Download the raw file: on Hugging Face, its address has "
            "/resolve/ in place of /blob/."
        )


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _same(a: Path, b: Path) -> bool:
    if a.exists() and b.exists():
        return a.samefile(b)
    # A Mac's disk ignores case.
    return os.path.realpath(a).casefold() == os.path.realpath(b).casefold()


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path] = ()) -> None:
    """Before the work begins: each output can be written, and replaces no input or other output."""
    taken = [("input", path) for path in inputs]
    for path in outputs:
        if _is_stream(path):
            continue
        for role, other in taken:
            if _same(path, other) and not path.is_dir():
                raise AneLlamaError(
                    f"writing {path} would replace the {role} {other}. Choose another name."
                )
        _check_writable(path)
        taken.append(("other output", path))


def _check_writable(path: Path) -> None:
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise AneLlamaError(
            f"the folder {path.parent} does not exist. Create it, or choose another output."
        )
    if path.is_dir():
        raise AneLlamaError(f"{path} is a folder. Give the name of a file.")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise AneLlamaError(
            f"cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from error


@contextmanager
def replacing(path: Path, keep_mode: bool = True) -> Iterator[Path]:
    """A file or folder to write, which takes the target's place once it is complete."""
    target = Path(os.path.realpath(path))
    stream = _is_stream(path)
    folder = Path(tempfile.gettempdir()) if stream else target.parent
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
        if stream:  # a pipe or a device is written to, and must not be renamed over
            path.write_bytes(partial.read_bytes())
            return
        if keep_mode and target.exists():
            shutil.copymode(target, partial)
        if partial.is_dir():
            shutil.rmtree(target, ignore_errors=True)
        else:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise AneLlamaError(
            f"cannot write {path}: {error.strerror}. Check the disk's free space."
        ) from error
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def check_space(folder: Path, needed: float, what: str, way_out: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise AneLlamaError(
            f"{folder} has {free / 1e6:,.1f} MB free, and {what} needs {needed / 1e6:,.1f} MB. "
            f"{way_out}"
        )
