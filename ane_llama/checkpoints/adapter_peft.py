"""The tensors of an adapter that peft saved, by module, held against its adapter_config.json."""

import re
from collections.abc import Iterable

from ane_llama.checkpoints.adapter_config import AdapterConfig
from ane_llama.checkpoints.adapter_files import ADAPTER_CONFIG
from ane_llama.checkpoints.adapter_module import (
    COPY,
    MAGNITUDES,
    SUBTRACTED_INITS,
    TRAINED_ROWS,
    AdaptedModule,
    Modules,
    module_at,
    unused,
)
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.errors import AneLlamaError

_TENSOR_NAME = re.compile(
    r"""
    (?:base_model\.model\.)?
    (?P<path>[\w.]+?) \.
    (?:token_adapter\.)?
    (?: (?P<wrapper>base_layer|original_module|modules_to_save) \. )?
    (?:default\.)?
    (?:
        lora_ (?:embedding_)? (?P<lora>[AB]|magnitude_vector)
        (?:\.default)? (?: \.weight | (?P<bias>\.bias) )?
      | (?P<whole>\w+) (?:\.default)?
    )
    """,
    re.VERBOSE,
)
_FOR_TRAINING_ONLY = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_LORA_TENSORS = ("A", "B", "B.bias", MAGNITUDES, "A.bias")


def peft_modules(tensors: Iterable[StoredTensor], config: AdapterConfig) -> Modules:
    modules: Modules = {}
    try:
        for tensor in tensors:
            if not _FOR_TRAINING_ONLY.search(tensor.name):
                _add(modules, tensor, config)
        for module in modules.values():
            _configure(module, config)
    except (re.error, TypeError, AttributeError) as error:
        raise AneLlamaError(
            f"{config.keys.source} has a pattern that cannot be used ({error}). Give the file that "
            "peft saved."
        ) from error
    return modules


def _add(modules: Modules, tensor: StoredTensor, config: AdapterConfig) -> None:
    match = _TENSOR_NAME.fullmatch(tensor.name)
    if not match:
        raise unused(tensor, "it is not of a kind that is known here")
    module = module_at(modules, match["path"])
    if module is None:
        return
    if match["lora"]:
        kind = match["lora"] + (match["bias"] or "")
    elif config.saves_a_copy(module.path) and match["wrapper"] != "original_module":
        kind = COPY + match["whole"]  # the original stays, and a tied head goes on reading it
    else:
        kind = match["whole"]
    module.tensors[kind] = tensor


def _configure(module: AdaptedModule, config: AdapterConfig) -> None:
    tensors = module.tensors
    if TRAINED_ROWS in tensors:
        module.trained_rows = config.trained_rows(module.path)
        if (len(module.trained_rows),) != tensors[TRAINED_ROWS].shape[:1]:
            raise unused(tensors[TRAINED_ROWS], '"trainable_token_indices" does not list its rows')
    lora = [tensors[kind] for kind in _LORA_TENSORS if kind in tensors]
    if not lora:
        return
    if not config.targets(module.path):
        raise unused(lora[0], f"{ADAPTER_CONFIG} does not target its module")
    module.check_factors(config.rank(module.path))
    if (MAGNITUDES in tensors) != config.dora:
        raise unused(
            lora[-1], f"its module's tensors do not go with {config.keys.show('use_dora')}"
        )
    module.scaling = config.scaling(module.path)
    module.subtracted_init = config.init if config.init in SUBTRACTED_INITS else None
