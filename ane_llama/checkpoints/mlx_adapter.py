"""An adapter that mlx-lm saved: LoRA, DoRA, or the layers that a full fine-tune changed."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ane_llama.checkpoints.adapter_module import (
    MAGNITUDES,
    ROW_MAGNITUDES,
    AdaptedModule,
    Modules,
    module_at,
    unused,
)
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.settings import Keys
from ane_llama.errors import AneLlamaError

_TYPE, _PARAMETERS = "fine_tune_type", "lora_parameters"
_LORA, _DORA, _FULL = "lora", "dora", "full"
_FACTORS = {"lora_a": "A", "lora_b": "B"}
_MAGNITUDES = "m"


def mlx_base(config: Keys, folder: Path) -> str | None:
    """The model that it was trained on.

    The config has both paths as they were typed, so the adapter's own tells where that was.
    """
    base, saved_to = config.values.get("model"), config.values.get("adapter_path")
    if not isinstance(base, str) or not base:
        return None
    own, typed = folder.absolute().parts, Path(str(saved_to)).parts
    if own[-len(typed) :] == typed or not typed:
        from_there = Path(*own[: len(own) - len(typed)], base)
        if from_there.exists():
            return str(from_there)
    return base


def mlx_modules(tensors: Iterable[StoredTensor], config: Keys) -> Modules:
    """The tensors tell which layers and keys were trained."""
    kind = config.values.get(_TYPE) or _LORA
    if kind not in (_LORA, _DORA, _FULL):
        raise config.invalid(_TYPE, f'"{_LORA}", "{_DORA}" or "{_FULL}"')
    if config.values.get("qat"):
        raise _not_merged(config, f"has {config.show('qat')}")
    parameters = None if kind == _FULL else _parameters(config)

    modules: Modules = {}
    for tensor in tensors:
        path, _, leaf = tensor.name.rpartition(".")
        module = module_at(modules, path)
        if module is None:
            continue
        if kind == _FULL and leaf not in _FACTORS:
            module.tensors[leaf] = tensor
        elif kind != _FULL and leaf in _FACTORS:
            module.tensors[_FACTORS[leaf]] = _transposed(tensor)
        elif kind == _DORA and leaf == _MAGNITUDES:
            module.tensors[ROW_MAGNITUDES if module.is_embedding else MAGNITUDES] = tensor
        else:
            raise unused(tensor, f'it does not go with "{_TYPE}": "{kind}"')
    if parameters:
        for module in modules.values():
            _configure(module, parameters, kind == _DORA)
    return modules


def _parameters(config: Keys) -> Keys:
    stated = config.values.get(_PARAMETERS)
    if not isinstance(stated, dict):  # mlx-vlm's first form, whose scale changed between releases
        raise _not_merged(config, f'has no "{_PARAMETERS}"')
    return Keys(config.source, stated)


def _configure(module: AdaptedModule, parameters: Keys, dora: bool) -> None:
    module.check_factors(parameters.size("rank"))
    if dora and not module.tensors.keys() & {MAGNITUDES, ROW_MAGNITUDES}:
        raise unused(module.tensors["A"], "its module lacks DoRA's magnitudes")
    module.scaling = parameters.number("scale")  # unlike peft's alpha, not divided by the rank


def _transposed(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, shape=tensor.shape[::-1], load=lambda: tensor.load().T)


def _not_merged(config: Keys, cause: str) -> AneLlamaError:
    return AneLlamaError(
        f"{config.source} {cause}, so the adapter is not merged here. Fuse it with the library "
        "that trained it, and give the fused model."
    )
