"""Models on Hugging Face, named as owner/name[/folder or file][@revision]: list once, choose, then download."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path, PurePosixPath

from ane_llama import progress
from ane_llama.errors import AneLlamaError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[^/@]*)*)/?(?:@(\w[\w./-]*))?")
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

# Given a folder's file names, the one that the id names if any, and a way to download one.
Fetch = Callable[[list[str], str | None, Callable[[str], Path]], None]


def locate(source: str | Path, fetch: Fetch) -> Path:
    """The file or folder that `source` names. For a Hugging Face id, `fetch` downloads what is needed of it."""
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        return path
    match = _HUB_ID.fullmatch(str(source))
    if not match or Path(match[1]).suffix.lower() in _FILE_SUFFIXES or Path(path.parts[0]).is_dir():
        raise AneLlamaError(
            f"{source} does not exist. Give a file, a folder or a Hugging Face id (owner/name)."
        )
    repo, inside, revision = match[1], PurePosixPath(match[2].lstrip("/")), match[3]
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


def _download(repo: str, inside: PurePosixPath, revision: str | None, fetch: Fetch) -> Path:
    import huggingface_hub as hub

    try:
        commit = hub.resolve_revision(repo, revision=revision)
        # list_repo_files retries for half a minute, which a user with no connection would wait out.
        files = [
            PurePosixPath(file.rfilename)
            for file in hub.model_info(repo, revision=commit.resolved).siblings or ()
        ]
    except Exception as error:
        try:
            cached = hub.snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except hub.errors.LocalEntryNotFoundError:
            raise error from None
        log.info("Hugging Face did not list %s, so the cached copy is used.", repo)
        return Path(cached, inside)

    folder = inside.parent if inside in files else inside
    snapshots = []

    def download(name: str) -> Path:
        with nullcontext() if progress.display.get() else hub.utils.disable_progress_bars():
            path = Path(hub.hf_hub_download(repo, str(folder / name), revision=commit))
        snapshots.append(path.parents[len(folder.parts)])
        return path

    if not (names := sorted(file.name for file in files if file.parent == folder)):
        raise AneLlamaError(f"{repo} has no file or folder {inside}. Check the name.")
    fetch(names, inside.name if inside in files else None, download)
    return snapshots[0] / inside


def _explain(repo: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError) or (revision and status == 404):
        return f"{repo} has no revision {revision}. Check the name, and give a branch, a tag or a commit."
    if (
        isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        or status == 404
    ):
        return (
            f"{repo} is neither a local path nor a model on Hugging Face. Check the spelling; "
            "for a private model, run `hf auth login`."
        )
    if status in (401, 403):
        return (
            f"Hugging Face refused access to {repo} (HTTP {status}). Run `hf auth login` with a token that may read "
            "it, check any proxy or mirror, or give a local folder."
        )
    if status is None and isinstance(
        error, errors.RevisionResolutionError | errors.LocalEntryNotFoundError | ConnectionError
    ):
        return (
            f"{repo} is not in the local cache, and Hugging Face is offline or out of reach. "
            "Check the connection and HF_HUB_OFFLINE, or give a local folder."
        )
    return f"Downloading {repo} failed: {error.__cause__ or error}. Try again, or give a folder."
