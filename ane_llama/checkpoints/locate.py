"""Choose one complete set of weight files from a file, a folder or a Hugging Face id."""

import logging
import re
from pathlib import Path

from ane_llama.checkpoints.tensors import META_SHARD
from ane_llama.errors import AneLlamaError
from ane_llama.files import download, local_path, read_json
from ane_llama.tokenizers import TOKENIZER_FILES

log = logging.getLogger(__name__)

# In the order in which transformers looks for them.
_HF_SETS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHER_SETS = ("model-*.safetensors", "pytorch_model-*.bin", "consolidated.*.pth", "consolidated.safetensors")
_ANY_SET = ("*.safetensors", "*.pth", "*.pt", "*.ckpt", "*.bin", "*.gguf")
_NOT_WEIGHTS = re.compile(r"\.|tok|training_args|optimizer|scheduler|rng_state|recipe_state")
_HF_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)(\.\w+)")


def find_weights(source: str | Path) -> list[Path]:
    path = local_path(source) or _download_one_set(str(source))
    files = _choose(path) if path.is_dir() else _whole_set(path)
    for file in files:
        if not file.exists():
            raise AneLlamaError(f"Shard {file.name} is missing from {file.parent}. Download it.")
    return files


def transformers_set(folder: Path) -> list[Path] | None:
    """The weight files that transformers would load from this folder."""
    return next((_whole_set(folder / name) for name in _HF_SETS if (folder / name).exists()), None)


def _choose(folder: Path) -> list[Path]:
    present = [file for kind in _ANY_SET for file in folder.glob(kind) if not _NOT_WEIGHTS.match(file.name)]
    chosen = transformers_set(folder)
    if chosen is None:
        for kind in (*_OTHER_SETS, *_ANY_SET):
            sets = sorted({tuple(_whole_set(file)) for file in present if file.match(kind)})
            if len(sets) > 1:
                names = ", ".join(files[0].name for files in sets)
                raise AneLlamaError(f"{folder} holds several checkpoints ({names}). Give the file to use.")
            if sets:
                chosen = list(sets[0])
                break
        else:
            raise AneLlamaError(f"{folder} holds no weights ({', '.join(_ANY_SET[:-1])}). Check the path.")
    if unused := sorted(file.name for file in present if file not in chosen):
        log.warning("Using %s, not %s.", ", ".join(file.name for file in chosen), ", ".join(unused))
    return chosen


def _whole_set(file: Path) -> list[Path]:
    """All files of the set that this index or shard belongs to, present or not."""
    if file.name.endswith(".index.json"):
        shards = read_json(file).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise AneLlamaError(f'{file} has no "weight_map". Download it again.')
        return sorted({file.parent / Path(str(name)).name for name in shards.values()})
    if match := _HF_SHARD.fullmatch(file.name):
        stem, number, count, suffix = match.groups()
        numbers = range(1, max(int(count), 1) + 1)
        return [file.with_name(f"{stem}-{i:0{len(number)}}-of-{count}{suffix}") for i in numbers]
    if META_SHARD.fullmatch(file.name):
        last = max(int(match[1]) for f in file.parent.iterdir() if (match := META_SHARD.fullmatch(f.name)))
        return [file.with_name(f"consolidated.{i:02}.pth") for i in range(last + 1)]
    return [file]


def _download_one_set(repo: str) -> Path:
    small = ("config.json", "generation_config.json", "params.json", *TOKENIZER_FILES)
    for kind in (*_HF_SETS, *_OTHER_SETS, "*.safetensors", "*.pth", "*.pt"):
        folder = download(repo, [kind, *small])
        if found := sorted(folder.glob(kind)):
            if kind.endswith(".index.json"):
                download(repo, [file.name for file in _whole_set(found[0])])
            return folder
    raise AneLlamaError(f"{repo} has no safetensors or PyTorch weights. Use the model's original repository.")
