"""Models on Hugging Face, named as owner/name[/folder or file][@revision]."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

from ane_llama import progress
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.settings import TEMPLATE_FOLDER

log = logging.getLogger(__name__)

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<inside>(?:/\w[^/@]*)*)/?(?:@(?P<revision>\w[\w./-]*))?"
)
_FILE_SUFFIXES = {
    ".bin",
    ".ckpt",
    ".gguf",
    ".json",
    ".model",
    ".pt",
    ".pte",
    ".pth",
    ".safetensors",
    ".txt",
}

Download = Callable[[str], Path]
# Given a folder's file names, the one that the id names if any, and a way to download one.
Fetch = Callable[[list[str], str | None, Download], None]


def locate(source: str | Path, fetch: Fetch) -> Path:
    """The file or folder that `source` names. Of a Hugging Face id, `fetch` downloads a part."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    match = _HUB_ID.fullmatch(str(source))
    if not match or _is_meant_as_path(match["repo"]):
        raise AneLlamaError(
            f"{source} does not exist. Give a file, a folder or a Hugging Face id (owner/name)."
        )
    repo, revision = match["repo"], match["revision"]
    inside = PurePosixPath(match["inside"].lstrip("/"))
    try:
        found = _download(repo, inside, revision, fetch)
    except AneLlamaError:
        raise
    except Exception as error:  # the HTTP client's errors share no base class with the hub's
        raise AneLlamaError(_explain(repo, revision, error)) from error
    if not found.exists():
        raise AneLlamaError(
            f"{repo} has no usable {inside}, or it is not in the local cache. Check the name."
        )
    return found


def locate_offline(source: str) -> Path | None:
    """What `source` names, if that is on this machine: as a path, or in Hugging Face's cache."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    match = _HUB_ID.fullmatch(source)
    snapshot = _cached_snapshot(match["repo"], match["revision"]) if match else None
    if not match or not snapshot:
        return None
    path = snapshot / match["inside"].lstrip("/")
    return path if path.exists() else None


def _is_meant_as_path(repo: str) -> bool:
    path = Path(repo)
    return path.suffix.lower() in _FILE_SUFFIXES or path.parent.is_dir()


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    import huggingface_hub as hub

    try:
        folder = hub.snapshot_download(
            repo, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HFValidationError):
        return None
    return Path(folder)


def _download(repo: str, inside: PurePosixPath, revision: str | None, fetch: Fetch) -> Path:
    import huggingface_hub as hub

    try:
        commit = hub.resolve_revision(repo, revision=revision)
        # Not list_repo_files, which retries for half a minute when there is no connection.
        listing = hub.model_info(repo, revision=commit.resolved).siblings or ()
    except Exception:
        cached = _cached_snapshot(repo, revision)
        if cached is None:
            raise
        log.info("Hugging Face did not list %s, so the cached copy is used.", repo)
        return cached / inside

    files = [PurePosixPath(file.rfilename) for file in listing]
    folder = inside.parent if inside in files else inside
    listed = (folder, folder / TEMPLATE_FOLDER)
    names = sorted(str(file.relative_to(folder)) for file in files if file.parent in listed)
    if not names:
        raise AneLlamaError(f"{repo} has no file or folder {inside}. Check the name.")
    snapshots = []

    def download(name: str) -> Path:
        file = folder / name
        with nullcontext() if progress.display.get() else hub.utils.disable_progress_bars():
            path = Path(hub.hf_hub_download(repo, str(file), revision=commit))
        snapshots.append(path.parents[len(file.parts) - 1])
        return path

    fetch(names, inside.name if inside in files else None, download)
    return snapshots[0] / inside


def _explain(repo: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    status = getattr(response, "status_code", None)
    unknown = (errors.RepositoryNotFoundError, errors.HFValidationError)
    offline = (errors.RevisionResolutionError, errors.LocalEntryNotFoundError, ConnectionError)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run "
            "`hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError) or (revision and status == 404):
        return (
            f"{repo} has no revision {revision}. Check the name, and give a branch, a tag or a "
            "commit."
        )
    if isinstance(error, unknown) or status == 404:
        return (
            f"{repo} is neither a local path nor a model on Hugging Face. Check the spelling; "
            "for a private model, run `hf auth login`."
        )
    if status in (401, 403):
        return (
            f"Hugging Face refused access to {repo} (HTTP {status}). Run `hf auth login` with a "
            "token that may read it, check any proxy or mirror, or give a local folder."
        )
    if status is None and isinstance(error, offline):
        return (
            f"{repo} is not in the local cache, and Hugging Face is offline or out of reach. "
            "Check the connection and HF_HUB_OFFLINE, or give a local folder."
        )
    return f"Downloading {repo} failed: {cause}. Try again, or give a folder."
