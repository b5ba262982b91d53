"""Read a GGUF as the Hugging Face checkpoint that llama.cpp's converter made it from."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from ane_llama.checkpoints.families import FAMILIES, GgufForm
from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.generation_config import read_generation_defaults
from ane_llama.checkpoints.hf_config import read_hf_config
from ane_llama.checkpoints.settings import Keys, Settings
from ane_llama.config import GenerationDefaults
from ane_llama.errors import AneLlamaError
from ane_llama.files import CUT_OFF, read_bytes
from ane_llama.tokenizers.gguf_vocabulary import gguf_stop_ids

# By architecture, which is also the "model_type".
_FORMS = {name: family.gguf for name, family in FAMILIES.items() if family.gguf}
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}": f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_KEYS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "rope.freq_base": "rope_theta",
}
_ROPE_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scale_linear": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.attn_factor": "attention_factor",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Read below, known from the tensors, or left over from a hybrid's config.
_OTHER_KEYS = re.compile(
    r"rope\.(dimension_count|scaling\.finetuned)|vocab_size|.*feed_forward_length|ssm\..*"
    r"|attention\.(value_length|rope_pattern)|expert_used_count|tensor_data_layout"
)
_ROPE_PATTERN = "attention.rope_pattern"  # a list even where all layers agree
_TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<kind>weight|bias)")
_LLAMA3_DIVISORS = "rope_freqs.weight"  # its RoPE scaling, worked out for each channel
_ROPE_TENSORS = (_LLAMA3_DIVISORS, "rope_factors_short.weight", "rope_factors_long.weight")
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_VERSIONS = (b"\2\0\0\0", b"\3\0\0\0")


class _Reader(gguf.GGUFReader):
    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> np.ndarray:
        """The library's own takes seconds over a vocabulary, and reads on past a file's end."""
        return np.frombuffer(self._bytes, dtype, int(count), int(offset))

    @cached_property
    def _bytes(self) -> memoryview:
        return memoryview(self.data)


@dataclass(frozen=True)
class Gguf:
    path: Path
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]  # under the file's own names

    @staticmethod
    def read(files: Sequence[Path]) -> "Gguf":
        """The first of several files has the settings."""
        values: dict[str, Any] = {}
        tensors: dict[str, StoredTensor] = {}
        for path in files:
            own_values, own_tensors = _read_file(path)
            values = own_values | values
            tensors |= {tensor.name: tensor for tensor in own_tensors}
        count = values.get("split.count") or 1
        if count != len(files):
            raise AneLlamaError(
                f"{files[0]} is one of {count} files. Give them all their own names, which end in "
                f"-00001-of-{count:05}.gguf and so on."
            )
        return Gguf(files[0], values, tensors)

    @property
    def architecture(self) -> str:
        kind = self.values.get("general.type", "model")
        name = str(self.values.get("general.architecture"))
        if kind != "model" or name not in _FORMS:
            raise AneLlamaError(
                f"{self.path} holds a {kind} of architecture {name}. Give a model that is one of: "
                f"{', '.join(_FORMS)}."
            )
        return name

    @property
    def form(self) -> GgufForm:
        return _FORMS[self.architecture]

    @property
    def quantized_as(self) -> str | None:
        """The type of most of its quantized tensors."""
        kinds = Counter(
            tensor.dtype for tensor in self.tensors.values() if tensor.dtype not in _FLOATS
        )
        return kinds.most_common(1)[0][0] if kinds else None

    def hf_tensors(self) -> list[tuple[str, StoredTensor]]:
        """Each with its name in Hugging Face's files."""
        modules = {**_MODULES, **self.form.modules}

        def renamed(name: str) -> str:
            match = _TENSOR_NAME.fullmatch(name)
            if not match or match["module"] not in modules:
                return name
            layer = f"layers.{match['layer']}." if match["layer"] else ""
            return f"{layer}{modules[match['module']]}.{match['kind']}"

        return [
            (renamed(name), replace(tensor, dtype="F32"))
            for name, tensor in self.tensors.items()
            if name not in _ROPE_TENSORS
        ]

    def settings(self) -> Settings:
        keys = self._model_keys()
        found = read_hf_config(self.path, self._hf_config(keys), alone=True)
        if _LLAMA3_DIVISORS in self.tensors:
            stored = {_LLAMA3_DIVISORS: self.tensors[_LLAMA3_DIVISORS].load().tolist()}
            divisors = Keys(keys.source, stored).numbers(_LLAMA3_DIVISORS)
            found = replace(found, rope=replace(found.rope, divisors=divisors))
        if not self.form.has_rope(keys.values):
            found = replace(found, has_rope=lambda layer: False)
        # No key says which biases there are, so the tensors do.
        extras = {name: has for name, has in found.extras.items() if ".bias" not in name}
        return replace(found, files=(), extras=extras, generation=self._generation())

    def _model_keys(self) -> Keys:
        """The architecture's keys, without their prefix. One that is set must be known."""
        prefix = f"{self.architecture}."
        own = {}
        for key, value in self.values.items():
            if key.startswith(prefix):
                name = key.removeprefix(prefix)
                own[name] = value if name == _ROPE_PATTERN else _same_for_all_layers(value)
            elif "hadamard" in key:  # its weights are rotated
                own[key] = value
        if own.get("attention.causal") is True:
            del own["attention.causal"]
        keys = Keys(str(self.path), own)
        unknown = keys.unread((*_KEYS, *_ROPE_KEYS), _OTHER_KEYS)
        keys.screen({}, [key for key in unknown if own[key]])
        return keys

    def _hf_config(self, keys: Keys) -> dict[str, Any]:
        kind = self.architecture
        config = {ours: keys.values[key] for key, ours in _KEYS.items() if keys.values.get(key)}
        config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
        head_dim = self._head_dim(keys)
        rotated = keys.optional_size("rope.dimension_count") or head_dim
        if rotated != head_dim:
            if not FAMILIES[kind].partial_rope:
                raise AneLlamaError(
                    f"{self.path} rotates {rotated} of a head's {head_dim} channels, which no "
                    f"{kind} does. Convert the model again."
                )
            config["partial_rotary_factor"] = (rotated + 0.5) / head_dim  # it is rounded down
        config |= self.form.config(keys.values, head_dim)
        return config | {
            "model_type": kind,
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "rope_scaling": self._rope_scaling(keys),
            "bos_token_id": self.values.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": gguf_stop_ids(self.values),
        }

    def _head_dim(self, keys: Keys) -> int:
        if "attention.key_length" in keys:
            return keys.size("attention.key_length")
        heads = keys.size("attention.head_count")
        query = self.tensors.get("blk.0.attn_q.weight")
        return (query.shape[0] if query else keys.size("embedding_length")) // heads

    def _rope_scaling(self, keys: Keys) -> dict[str, Any] | None:
        rope = {ours: keys.values[key] for key, ours in _ROPE_KEYS.items() if key in keys}
        for length in ("short", "long"):
            tensor = self.tensors.get(f"rope_factors_{length}.weight")
            if tensor:
                rope |= {"rope_type": "longrope", f"{length}_factor": tensor.load().tolist()}
        kind = rope.get("rope_type", "linear" if rope.get("factor") else "none")
        return None if kind == "none" else rope | {"rope_type": kind}

    def _generation(self) -> GenerationDefaults:
        stated = {}
        for key, ours in _SAMPLING_KEYS.items():
            value = self.values.get(f"general.sampling.{key}")
            # The shortest decimal that gives this float32: 0.6, and not 0.60000002.
            stated[ours] = float(str(np.float32(value))) if isinstance(value, float) else value
        if self.values.get("general.sampling.penalty_last_n") == 0:  # it looks at no token
            stated["repetition_penalty"] = None
        return read_generation_defaults(Keys(str(self.path), stated))


def _same_for_all_layers(value: Any) -> Any:
    """A hybrid's converter states some sizes once for each layer."""
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        return value[0]
    return value


def _read_file(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    if read_bytes(path, 8)[4:] not in _VERSIONS:
        raise AneLlamaError(
            f"{path} is not a little-endian GGUF of version 2 or 3. Convert the model again."
        )
    try:
        reader = _Reader(path)
        values = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, RecursionError) as error:
        raise AneLlamaError(f"Cannot read {path} as GGUF ({error}): {CUT_OFF}.") from error
    tensors = []
    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        kind = tensor.tensor_type
        load = partial(_load, path, tensor.name, kind, tensor.data_offset, tensor.n_bytes, shape)
        tensors.append(StoredTensor(tensor.name, path, shape, kind.name, load))
    return values, tensors


def _load(
    path: Path, name: str, kind: Any, offset: int, size: int, shape: tuple[int, ...]
) -> torch.Tensor:
    data = np.fromfile(path, np.uint8, size, offset=offset)
    if kind.name in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[kind.name]).view(shape)
    try:
        return torch.from_numpy(gguf.dequantize(data.reshape(*shape[:-1], -1), kind))
    except NotImplementedError as error:
        raise AneLlamaError(
            f"Tensor {name} in {path} has type {kind.name}, which cannot be read. Use an F16 GGUF."
        ) from error
