"""Which folder an export's weights go to: one that the user names, one in the cache, or a temporary one."""

import errno
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from ane_llama.errors import AneLlamaError
from ane_llama.quantization.folder import (
    LOCK,
    MANIFEST,
    DamagedManifest,
    Folder,
    digest,
    folder_bytes,
    is_weights_folder,
    read_manifest,
)
from ane_llama.quantization.recipe import recipe_differences
from ane_llama.quantization.store import is_complete

log = logging.getLogger(__name__)

LIMIT = 20 * 10**9
_DIFFERENCES = {
    "checkpoint": "another checkpoint",
    "config": "other params",
    "tokenizer": "another tokenizer",
    "calibration": "another calibration text",
    "method": "another release's method",
}


def cache_folder() -> Path:
    named = os.environ.get("ANE_LLAMA_CACHE")
    return (
        Path(os.path.expanduser(named)).absolute()
        if named
        else platformdirs.user_cache_path("ane-llama")
    ) / "weights"


def make_room(needed: float) -> None:
    """Drop the least recently used folders that no command is using, until `needed` more bytes fit in the limit."""
    entries = []
    for path in cache_folder().glob("[0-9a-f]" * 24):
        with suppress(OSError):  # another export may be dropping it
            used = max(file.stat().st_mtime for file in (path, *path.glob(LOCK)))
            entries.append((used, folder_bytes(path), path))
    excess = needed + sum(size for _, size, _ in entries) - LIMIT
    for _, size, path in sorted(entries):
        with suppress(OSError), closing(folder := Folder(path)):
            if excess > 0 and folder.lock(alone=True, wait=False):
                _empty(path)
                (path / LOCK).unlink()
                path.rmdir()
                excess -= size
                log.info(
                    "Dropped %s (%.1f MB) to keep the cache under %g GB.",
                    path,
                    size / 1e6,
                    LIMIT / 1e9,
                )


def _empty(path: Path) -> None:
    (path / MANIFEST).unlink(missing_ok=True)
    for file in path.iterdir():
        if file.name != LOCK:
            file.unlink()


def _refuse_other_content(path: Path, made_from: dict[str, Any]) -> None:
    way_out = "It is left as it was. Name another `weights_dir`"
    if path.exists() and not path.is_dir():
        raise AneLlamaError(f"{path} is a file. {way_out}.")
    if not is_weights_folder(path):
        # Ours before its manifest was written holds only a lock and a partial file.
        others = (
            f.name
            for f in path.glob("*")
            if not re.fullmatch(rf"{LOCK}|\.DS_Store|\.\w{{32}}\.partial", f.name)
        )
        if (other := next(others, None)) and not is_weights_folder(
            path
        ):  # another export may have just begun
            raise AneLlamaError(
                f"{path} holds {other}, and is not a weights folder. {way_out}, new or empty."
            )
        if not other:
            return
    if not (manifest := read_manifest(path))["files"]:  # begun, and refused before any work
        return
    theirs = manifest["made_from"]
    causes = [cause for key, cause in _DIFFERENCES.items() if theirs.get(key) != made_from[key]]
    causes += recipe_differences(theirs["recipe"], made_from["recipe"])
    if causes:
        raise AneLlamaError(
            f"{path} holds weights made with {causes[0]}. {way_out}, or give this folder as `checkpoint` to use it."
        )


def _enter(folder: Folder, made_from: dict[str, Any], named: bool) -> None:
    """Lock it: shared if it is complete, and else alone, ready to be written."""
    for alone in (False, True):
        while True:
            if named:
                _refuse_other_content(folder.path, made_from)
            folder.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                if folder.lock(alone=alone):
                    break
            if not folder.path.parent.is_dir():
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if named:
            _refuse_other_content(folder.path, made_from)
        os.utime(folder.path / LOCK)
        try:
            folder.load()
        except DamagedManifest:
            folder.manifest = {}
        if is_complete(folder):
            folder.lock(alone=False)
            return
    for file in folder.path.glob(".*.partial"):  # left by a kill
        file.unlink()
    if folder.manifest.get("made_from") != made_from:
        if not named:
            _empty(folder.path)
        folder.begin(made_from)


@contextmanager
def open_folder(
    made_from: dict[str, Any], weights_dir: Path | None, no_cache: bool
) -> Iterator[Folder]:
    if not no_cache:
        with closing(folder := Folder(weights_dir or cache_folder() / digest(made_from)[:24])):
            try:
                _enter(folder, made_from, named=bool(weights_dir))
            except OSError as error:
                problem = f"cannot write in {folder.path}: {error.strerror}."
                if weights_dir:
                    raise AneLlamaError(
                        f"{problem} Name another `weights_dir`, or give this one as `checkpoint`."
                    ) from error
                log.warning(
                    "%s The weights will not be kept. Name another cache folder in ANE_LLAMA_CACHE.",
                    problem,
                )
            else:
                yield folder
                return
    with tempfile.TemporaryDirectory(prefix="ane-llama-") as scratch:
        folder = Folder(Path(scratch), kept=False)
        folder.begin(made_from)
        yield folder
