"""The user's files: find and read them, say why one cannot be used, and write ours whole or not at all."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ane_llama import progress
from ane_llama.errors import AneLlamaError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".bin", ".ckpt", ".gguf", ".json", ".model", ".pt", ".pte", ".pth", ".safetensors", ".txt"}
CUT_OFF = "it is damaged or cut off; download or copy it again"


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise AneLlamaError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    return parse_text(read_bytes(path), path)


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), path)


def parse_text(data: bytes, name: str | Path) -> str:
    refuse_placeholder(data, name)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise AneLlamaError(f"{name} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def parse_json(data: bytes, name: str | Path) -> dict[str, Any]:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise AneLlamaError(f'{name} gives "{key}" twice, as {value} and {values[key]}. Remove one.')
        return values

    refuse_placeholder(data, name)
    try:
        values = json.loads(data, object_pairs_hook=unambiguous)
    except ValueError as error:
        raise AneLlamaError(
            f"{name} is not valid JSON ({error}). Correct it, or download it again if it is cut off."
        ) from error
    if not isinstance(values, dict):
        raise AneLlamaError(f"{name} must hold one JSON object, in braces.")
    return values


def refuse_placeholder(data: bytes, name: str | Path) -> None:
    """Raise if `data`, a file or its start, is what a failed download leaves behind."""
    start = data[:256].lstrip().lower()
    if not data or data.isspace():
        raise AneLlamaError(f"{name} is empty. If it was downloaded, download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise AneLlamaError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith((b"<!doctype html", b"<html")):
        raise AneLlamaError(
            f"{name} is a web page (HTML). Download the raw file: on Hugging Face, its address has "
            "/resolve/ in place of /blob/."
        )


def local_path(source: str | Path) -> Path | None:
    """The file or folder that `source` names, or None if it is a Hugging Face id."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    if _HUB_ID.fullmatch(str(source)) and path.suffix not in _FILE_SUFFIXES and not path.parent.is_dir():
        return None
    raise AneLlamaError(f"{source} does not exist. Give a file, a folder or a Hugging Face id (owner/name).")


def download(repo: str, patterns: Iterable[str]) -> Path:
    """Fetch the matching top-level files of a Hugging Face model, and return their folder."""
    from huggingface_hub import errors, snapshot_download, utils

    try:
        with nullcontext() if progress.display.get() else utils.disable_progress_bars():
            return Path(snapshot_download(repo, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except errors.GatedRepoError as error:
        raise AneLlamaError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise AneLlamaError(
            f"{repo} is neither a local path nor a model on Hugging Face. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise AneLlamaError(
            f"{repo} is not in the local cache, and Hugging Face is offline or refused the request. "
            "Check the connection and HF_HUB_OFFLINE, or give a local folder."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        raise AneLlamaError(f"Downloading {repo} failed: {error}. Try again, or give a folder.") from error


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
