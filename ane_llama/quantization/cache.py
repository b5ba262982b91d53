"""Where an export's weights go: a folder that the user names, the cache, or a temporary one."""

import errno
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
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
from ane_llama.quantization.recipe import difference, recipe_differences
from ane_llama.quantization.store import Quantized, is_complete, read_quantized

log = logging.getLogger(__name__)

LIMIT = 20 * 10**9
_NAME_LENGTH = 24
_BEFORE_MANIFEST = re.compile(rf"{LOCK}|\.DS_Store|\.\w{{32}}\.partial")
_DIFFERENCES = {
    "method": "another release's method",
    "checkpoint": "another checkpoint",
    "config": "other params",
    "tokenizer": "another tokenizer",
    "calibration": "another calibration text",
}


def cache_folder() -> Path:
    named = os.environ.get("ANE_LLAMA_CACHE")
    if named:
        return Path(os.path.expanduser(named)).absolute() / "weights"
    return platformdirs.user_cache_path("ane-llama") / "weights"


def make_room(needed: float) -> None:
    """Drop the least recently used folders that no command is using, until that many bytes fit."""
    entries = []
    for path in cache_folder().glob("[0-9a-f]" * _NAME_LENGTH):
        with suppress(OSError):  # another export may be dropping it
            used = max(file.stat().st_mtime for file in (path, *path.glob(LOCK)))
            entries.append((used, folder_bytes(path), path))
    excess = needed + sum(size for _, size, _ in entries) - LIMIT
    for _, size, path in sorted(entries):
        with suppress(OSError), closing(Folder(path)) as folder:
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


@dataclass(frozen=True)
class Destination:
    named: Path | None  # else the cache
    kept: bool
    any_device: bool  # whether a named folder that another device finished will do
    is_usable: Callable[[Quantized], bool]  # finished weights that are not, are made again


def _foreign_file(path: Path) -> str | None:
    """Ours holds only a lock and a partial file before its manifest is written."""
    names = (file.name for file in path.glob("*"))
    return next((name for name in names if not _BEFORE_MANIFEST.fullmatch(name)), None)


def _refuse_other_content(path: Path, made_from: dict[str, Any], any_device: bool) -> None:
    way_out = "It is left as it was. Name another `weights_dir`"
    if path.exists() and not path.is_dir():
        raise AneLlamaError(f"{path} is a file. {way_out}.")
    foreign = _foreign_file(path)  # first, since another export may be just beginning
    if not is_weights_folder(path):
        if foreign:
            raise AneLlamaError(
                f"{path} holds {foreign}, and is not a weights folder. {way_out}, new or empty."
            )
        return
    manifest = read_manifest(path)
    if not manifest["files"]:  # begun and refused, or discarded
        return
    theirs = manifest["made_from"]
    causes = [cause for key, cause in _DIFFERENCES.items() if theirs.get(key) != made_from[key]]
    causes += recipe_differences(theirs["recipe"], made_from["recipe"])
    if manifest["result"] and not any_device and theirs.get("device") != made_from["device"]:
        causes.append(difference("device", theirs.get("device"), made_from["device"]))
    if causes:
        raise AneLlamaError(
            f"{path} holds weights made with {causes[0]}. {way_out}, "
            "or give this folder as `checkpoint` to use it."
        )


def _lock(folder: Folder, alone: bool) -> None:
    """Another export may drop the folder while we wait for it."""
    while True:
        folder.path.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if folder.lock(alone=alone):
                break
        if not folder.path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    os.utime(folder.path / LOCK)


def _enter(folder: Folder, made_from: dict[str, Any], destination: Destination) -> None:
    """Lock it: shared if its weights can be used, and else alone, ready to be written."""

    def check() -> None:
        if destination.named:
            _refuse_other_content(folder.path, made_from, destination.any_device)

    for alone in (False, True):
        check()  # before a lock is put in it
        _lock(folder, alone)
        check()
        try:
            folder.load()
        except DamagedManifest:
            folder.manifest = {}
        complete = is_complete(folder)
        if complete and destination.is_usable(read_quantized(folder, None)):
            folder.lock(alone=False)
            return
    for file in folder.path.glob(".*.partial"):  # left by a kill
        file.unlink()
    if complete or folder.manifest.get("made_from") != made_from:
        if not destination.named:
            _empty(folder.path)
        elif folder.manifest:
            folder.discard()
        folder.begin(made_from)


def _empty(path: Path) -> None:
    (path / MANIFEST).unlink(missing_ok=True)
    for file in path.iterdir():
        if file.name != LOCK:
            file.unlink()


@contextmanager
def open_folder(made_from: dict[str, Any], destination: Destination) -> Iterator[Folder]:
    if destination.kept:
        path = destination.named or cache_folder() / digest(made_from)[:_NAME_LENGTH]
        with closing(Folder(path)) as folder:
            try:
                _enter(folder, made_from, destination)
            except OSError as error:
                problem = f"cannot write in {path}: {error.strerror}."
                if destination.named:
                    raise AneLlamaError(
                        f"{problem} Name another `weights_dir`, or give this one as `checkpoint`."
                    ) from error
                log.warning(
                    "%s The weights will not be kept. Name another folder in ANE_LLAMA_CACHE.",
                    problem,
                )
            else:
                yield folder
                return
    with tempfile.TemporaryDirectory(prefix="ane-llama-") as scratch:
        folder = Folder(Path(scratch), kept=False)
        folder.begin(made_from)
        yield folder
