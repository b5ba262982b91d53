"""A weights folder: a manifest, files with checksums, and a lock. See docs/weights-folder.md."""

import fcntl
import hashlib
import json
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes, reading, replacing

log = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "ane-llama weights", 3
MANIFEST, LOCK = "manifest.json", "lock"
WORK = "work-"  # begins the names of files that only an unfinished folder needs

Content = bytes | Iterator[bytes] | Mapping[str, Tensor]


def digest(value: Any) -> str:
    """Of bytes, or of a JSON value however it is laid out."""
    if not isinstance(value, bytes):
        value = json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
    return hashlib.sha256(value).hexdigest()


def file_digest(path: Path) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def folder_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def is_weights_folder(path: Path) -> bool:
    if (path / "layer-000.safetensors").is_file():  # even with its manifest lost
        return True
    return (path / MANIFEST).is_file() and FORMAT.encode() in read_bytes(path / MANIFEST, 256)


class DamagedManifest(AneLlamaError):
    pass


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise AneLlamaError(
                f"{path} has format version {manifest['format_version']}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade ane-llama, or export the checkpoint to another "
                "`weights_dir`."
            )
        if manifest.pop("checksum") == digest(manifest):
            return manifest
    except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
        pass
    raise DamagedManifest(
        f"{path / MANIFEST} is missing, damaged or edited. "
        "Copy the folder again, or delete it and export the checkpoint."
    )


class Folder:
    """Readers share the lock, and a writer has it alone. It is freed however a process ends."""

    def __init__(self, path: Path, kept: bool = True):
        self.path, self.kept = path, kept
        self.manifest: dict[str, Any] = {}
        self._intact: dict[str, bool] = {}
        self._lock: int | None = None

    def lock(self, *, alone: bool, wait: bool = True) -> bool:
        """False if it is taken and we are not to wait, or if the folder was deleted meanwhile."""
        if self._lock is None:
            self._lock = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            self._release = weakref.finalize(self, os.close, self._lock)
        mode = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
        try:
            fcntl.flock(self._lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                return False
            log.info("Waiting for another command that is using %s.", self.path)
            fcntl.flock(self._lock, mode)
        if not os.fstat(self._lock).st_nlink:
            self.close()
        return self._lock is not None

    def close(self) -> None:
        if self._lock is not None:
            self._release()
        self._lock = None

    def load(self) -> None:
        manifest = read_manifest(self.path)
        if manifest != self.manifest:
            self.manifest, self._intact = manifest, {}

    def begin(self, made_from: dict[str, Any]) -> None:
        self.manifest = {"format": FORMAT, "format_version": FORMAT_VERSION, "made_from": made_from}
        self.manifest |= {"files": [], "result": None}
        self._intact = {}
        self._save()

    def _save(self) -> None:
        with replacing(self.path / MANIFEST) as file:
            file.write_text(
                json.dumps(self.manifest | {"checksum": digest(self.manifest)}, indent=1)
            )

    @property
    def checksums(self) -> dict[str, str]:
        """By file, in the order of their making."""
        return dict(self.manifest["files"])

    def has(self, name: str) -> bool:
        """Whether the file was finished, and is still as it was written."""
        if name not in self._intact and name in self.checksums:
            file = self.path / name
            self._intact[name] = file.is_file() and file_digest(file) == self.checksums[name]
        return self._intact.get(name, False)

    def read(self, name: str) -> dict[str, Tensor]:
        return safetensors.torch.load(read_bytes(self.path / name))

    def write(self, name: str, content: Content) -> None:
        if isinstance(content, Mapping):
            content = safetensors.torch.save(
                {key: tensor.cpu().contiguous() for key, tensor in content.items()}
            )
        with replacing(self.path / name) as path, path.open("wb") as file:
            hasher = hashlib.sha256()
            for block in [content] if isinstance(content, bytes) else content:
                hasher.update(block)
                file.write(block)
            checksums, checksum = self.checksums, hasher.hexdigest()
            if checksums.get(name, checksum) != checksum and not name.startswith(WORK):
                # Made again, as with other threads. What came after was fitted to the old one.
                self.remove(*list(checksums)[list(checksums).index(name) :])
                self.manifest["result"] = None
        self.manifest["files"] = list(map(list, (self.checksums | {name: checksum}).items()))
        self._intact[name] = True
        self._save()

    def remove(self, *names: str) -> None:
        self.manifest["files"] = [
            entry for entry in self.manifest["files"] if entry[0] not in names
        ]
        self._save()
        for name in names:
            self._intact.pop(name, None)
            (self.path / Path(name).name).unlink(missing_ok=True)

    def finish(self, result: dict[str, Any]) -> None:
        self.manifest["result"] = json.loads(json.dumps(result))
        self.remove(*(name for name in self.checksums if name.startswith(WORK)))
        # Any that was written, but killed before it was listed.
        for file in self.path.glob(f"{WORK}*.safetensors"):
            file.unlink()

    def discard(self) -> None:
        """Delete the weights, so that nothing can take them up again."""
        self.manifest["result"] = None
        self.remove(*self.checksums)
