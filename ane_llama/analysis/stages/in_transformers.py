"""A checkpoint as transformers and peft load it, to hold our reading of it against."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint
from ane_llama.checkpoints.families import WRAPPERS
from ane_llama.checkpoints.tensors import bare_name
from ane_llama.files import read_json
from ane_llama.progress import quiet_libraries


class NotLoaded(Exception):
    """Why the libraries cannot give this model's logits."""


def libraries_for(source: Checkpoint) -> list[str]:
    by_peft = source.adapter and not source.adapter.files.by_mlx
    return ["transformers", "peft"] if by_peft else ["transformers"]


def their_logits(source: Checkpoint, texts: Sequence[Sequence[int]]) -> list[Tensor]:
    if source.adapter and source.adapter.files.by_mlx:
        raise NotLoaded("it does not read mlx-lm's adapters.")
    if source.quantized_as:
        raise NotLoaded(f"they are quantized ({source.quantized_as}).")
    if source.hf_folder is None:
        raise NotLoaded("this is not a Hugging Face checkpoint.")
    libraries = libraries_for(source)
    if not all(map(find_spec, libraries)):
        raise NotLoaded(f"a library is missing. Run `pip install {' '.join(libraries)}`.")

    with quiet_libraries(), _without_progress_bars():
        try:
            model = _with_adapter(_base(source), source)
        except NotLoaded:
            raise
        except Exception as error:  # a folder that they do not know can raise almost anything
            cause = str(error).strip().partition("\n")[0][:200]
            raise NotLoaded(f"loading failed there ({cause}).") from error
        return [model(input_ids=torch.tensor([text])).logits[0] for text in texts]


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    def silent(factory: Any, arguments: Any, options: Any) -> Any:
        return factory(*arguments, **options | {"disable": True})

    before = logging.set_tqdm_hook(silent)
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def _is_multimodal(source: Checkpoint) -> bool:
    """An adapter may have been trained on the text model alone, and its names then need that."""
    config = read_json(source.folder / "config.json")
    paths = [module.path for module in source.adapter.modules.values()] if source.adapter else []
    on_text_model = any(path.startswith("model.layers.") for path in paths)
    return config.get("model_type") in WRAPPERS and not on_text_model


def _base(source: Checkpoint) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto: Any = AutoModelForImageTextToText if _is_multimodal(source) else AutoModelForCausalLM
    # A folder without any adapter, which transformers would load its own way.
    with tempfile.TemporaryDirectory() as base:
        for file in source.folder.absolute().iterdir():
            if not file.name.lower().startswith("adapter_"):
                Path(base, file.name).symlink_to(file)
        model, report = auto.from_pretrained(base, dtype=torch.float32, output_loading_info=True)
    # It makes up the tensors that it does not find, such as those that mlx-lm has renamed.
    missing = sorted(filter(bare_name, report["missing_keys"]))
    if missing:
        raise NotLoaded(f"it does not find {missing[0]} under the name that the files give it.")
    return model


def _with_adapter(model: Any, source: Checkpoint) -> Any:
    if source.adapter is None:
        return model
    from peft import PeftModel

    if len(model.get_input_embeddings().weight) != source.config.vocab_size:
        model.resize_token_embeddings(source.config.vocab_size, mean_resizing=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return PeftModel.from_pretrained(model, source.adapter.folder, torch_device="cpu").eval()
