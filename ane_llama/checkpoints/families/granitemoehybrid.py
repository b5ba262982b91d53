"""Granite 4 with attention in every layer and no experts: a Granite with gate and up fused."""

from dataclasses import replace

from ane_llama.checkpoints.families import granite, llama
from ane_llama.checkpoints.settings import Keys, Settings

_WIDTH = "shared_intermediate_size"
_UNUSED = (
    "num_experts_per_tok",
    "router_aux_loss_coef",
    "time_step_limit",
    "init_method",
    "normalization_function",
    "mamba_chunk_size",
    "mamba_conv_bias",
    "mamba_d_conv",
    "mamba_d_head",
    "mamba_d_state",
    "mamba_expand",
    "mamba_n_groups",
    "mamba_n_heads",
)


def _adjust(keys: Keys, settings: Settings) -> Settings:
    has_rope = keys.values.get("position_embedding_type") == "rope"
    return replace(
        granite.FAMILY.adjust(keys, settings),
        sizes=settings.sizes | {"hidden_dim": keys.size(_WIDTH)},
        quotes=settings.quotes | {"hidden_dim": keys.show(_WIDTH)},
        has_rope=lambda layer: has_rope,
    )


FAMILY = replace(
    granite.FAMILY,
    keys=(*granite.FAMILY.keys, "position_embedding_type", _WIDTH, *_UNUSED),
    optional=lambda keys: llama.biases(llama.attention_biases(keys)),
    sliding_window=lambda _: None,
    adjust=_adjust,
    modules={"shared_mlp.input_linear": ("gate", "up"), "shared_mlp.output_linear": ("down",)},
    defaults={"num_local_experts": 8, "layer_types": ["mamba"], _WIDTH: 1024},
    only={"num_local_experts": (0,)},
    gguf=None,  # the converter writes it as a Granite 3
)
