"""Read a GGUF as the Hugging Face checkpoint that llama.cpp's converter made it from."""

import logging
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

from ane_llama.checkpoints.formats import StoredTensor
from ane_llama.checkpoints.hf_config import read_hf_config
from ane_llama.checkpoints.settings import Keys, Settings
from ane_llama.errors import AneLlamaError
from ane_llama.files import CUT_OFF, read_bytes

log = logging.getLogger(__name__)

# By architecture, which is also the "model_type": whether the converter interleaved the rows of Q and K.
_INTERLEAVED = {
    "llama": True,
    "granite": True,
    "smollm3": True,
    "qwen2": False,
    "qwen3": False,
    "phi3": False,
}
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
# Read below, known from the tensors, or left over from a hybrid's config.
_OTHER_KEYS = re.compile(
    r"rope\.(dimension_count|scaling\.finetuned)|vocab_size|.*feed_forward_length|attention\.value_length|ssm\..*"
    r"|expert_used_count|tensor_data_layout|attention\.rope_pattern"
)
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class _Reader(gguf.GGUFReader):
    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> np.ndarray:
        """The library slices a memmap for every token, which takes many seconds, and reads on past a file's end."""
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
        tensors = {}
        for path in files:
            if read_bytes(path, 8)[4:] not in (b"\2\0\0\0", b"\3\0\0\0"):
                raise AneLlamaError(
                    f"{path} is not a little-endian GGUF of version 2 or 3. Convert the model again."
                )
            try:
                reader = _Reader(path)
                values = {name: field.contents() for name, field in reader.fields.items()} | values
            except (ValueError, LookupError, OverflowError, RecursionError) as error:
                raise AneLlamaError(f"Cannot read {path} as GGUF ({error}): {CUT_OFF}.") from error
            for tensor in reader.tensors:
                shape, kind = tuple(reversed(tensor.shape.tolist())), tensor.tensor_type
                load = partial(
                    _load, path, tensor.name, kind, tensor.data_offset, tensor.n_bytes, shape
                )
                tensors[tensor.name] = StoredTensor(tensor.name, path, shape, kind.name, load)
        if (count := values.get("split.count") or 1) != len(files):
            raise AneLlamaError(
                f"{files[0]} is one of {count} files. Give them all their own names, which end in "
                f"-00001-of-{count:05}.gguf "
                "and so on."
            )
        return Gguf(files[0], values, tensors)

    @property
    def architecture(self) -> str:
        name = self.values.get("general.architecture")
        if (
            self.values.get("general.type", "model") != "model"
            or not isinstance(name, str)
            or name not in _INTERLEAVED
        ):
            raise AneLlamaError(
                f"{self.path} holds a {self.values.get('general.type', 'model')} of architecture {name}. "
                f"Give a model that is one of: {', '.join(_INTERLEAVED)}."
            )
        return name

    @property
    def interleaved(self) -> bool:
        return _INTERLEAVED[self.architecture]

    @property
    def quantized_as(self) -> str | None:
        """The type of most of its quantized tensors."""
        kinds = Counter(
            tensor.dtype for tensor in self.tensors.values() if tensor.dtype not in _FLOATS
        )
        return kinds.most_common(1)[0][0] if kinds else None

    def hf_tensors(self) -> list[tuple[str, StoredTensor]]:
        """Each with its name in Hugging Face's files."""
        modules = _MODULES | ({"ffn_up": "mlp.gate_up_proj"} if self.architecture == "phi3" else {})

        def renamed(name: str) -> str:
            match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
            if not match or match[2] not in modules:
                return name
            return f"{f'layers.{match[1]}.' if match[1] else ''}{modules[match[2]]}.{match[3]}"

        return [
            (renamed(name), replace(t, dtype="F32"))
            for name, t in self.tensors.items()
            if name not in _ROPE_TENSORS
        ]

    def settings(self) -> Settings:
        kind = self.architecture
        # A hybrid's converter states some sizes once for each layer.
        own = {
            key.removeprefix(f"{kind}."): value[0]
            if isinstance(value, list) and value and value == value[:1] * len(value)
            else value
            for key, value in self.values.items()
            if key.startswith(f"{kind}.")
        }
        own |= {
            key: value for key, value in self.values.items() if "hadamard" in key
        }  # its weights are rotated
        keys = Keys(str(self.path), own)
        keys.screen(
            {},
            [
                key
                for key in keys.unread((*_KEYS, *_ROPE_KEYS), _OTHER_KEYS)
                if own[key] and (key, own[key]) != ("attention.causal", True)
            ],
        )
        config = {ours: own[key] for key, ours in _KEYS.items() if own.get(key)}
        head_dim = keys.optional_size("attention.key_length")
        if not head_dim and (query := self.tensors.get("blk.0.attn_q.weight")):
            head_dim = query.shape[0] // keys.size("attention.head_count")
        head_dim = head_dim or keys.size("embedding_length") // keys.size("attention.head_count")
        if (turning := keys.optional_size("rope.dimension_count") or head_dim) != head_dim:
            if kind != "phi3":
                raise AneLlamaError(
                    f"{self.path} turns {turning} of a head's {head_dim} channels, which no {kind} does. Convert "
                    "the model again."
                )
            config["partial_rotary_factor"] = (turning + 0.5) / head_dim
        if kind == "granite":
            config.setdefault("attention_multiplier", head_dim**-0.5)
        ids = [self.values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        config |= {
            "model_type": kind,
            "num_key_value_heads": config.get(
                "num_key_value_heads", config.get("num_attention_heads")
            ),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "rope_scaling": self._scaling(own),
            "bos_token_id": self.values.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": [id_ for id_ in ids if id_ is not None],
        }
        if kind == "smollm3":
            config["no_rope_layers"] = self.values.get("smollm3.attention.rope_pattern")
        found = read_hf_config(self.path, config, alone=True)
        if worked_out := self.tensors.get("rope_freqs.weight"):  # Llama 3's scaling
            divisors = Keys(str(self.path), {worked_out.name: worked_out.load().tolist()}).numbers(
                worked_out.name
            )
            found = replace(found, rope=replace(found.rope, divisors=divisors))
        if (
            kind == "granite" and own.get("rope.scaling.finetuned") is False
        ):  # llama.cpp's switch for Granite's RoPE
            found = replace(found, has_rope=lambda layer: False)
        # No key says which biases there are, so the tensors do.
        return replace(
            found,
            files=(),
            extras={name: x for name, x in found.extras.items() if ".bias" not in name},
        )

    def _scaling(self, own: dict[str, Any]) -> dict[str, Any] | None:
        rope = {ours: own[key] for key, ours in _ROPE_KEYS.items() if key in own}
        for length in ("short", "long"):
            if tensor := self.tensors.get(f"rope_factors_{length}.weight"):
                rope |= {"rope_type": "longrope", f"{length}_factor": tensor.load().tolist()}
        kind = rope.get("rope_type", "linear" if rope.get("factor") else "none")
        return None if kind == "none" else rope | {"rope_type": kind}


_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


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
