"""Granite 4, where every layer is attention and there are no experts: a Granite whose gate and up are one tensor."""

from dataclasses import replace

from ane_llama.checkpoints.families import Family, granite, llama
from ane_llama.checkpoints.settings import Keys, Settings

_UNUSED = (
    *(
        "num_experts_per_tok",
        "router_aux_loss_coef",
        "time_step_limit",
        "init_method",
        "normalization_function",
    ),
    *(
        f"mamba_{key}"
        for key in (
            "chunk_size",
            "conv_bias",
            "d_conv",
            "d_head",
            "d_state",
            "expand",
            "n_groups",
            "n_heads",
        )
    ),
)


def _adjust(keys: Keys, settings: Settings) -> Settings:
    rope, width = keys.values.get("position_embedding_type") == "rope", "shared_intermediate_size"
    return replace(
        granite.FAMILY.adjust(keys, settings),
        sizes=settings.sizes | {"hidden_dim": keys.size(width)},
        quotes=settings.quotes | {"hidden_dim": keys.show(width)},
        has_rope=lambda layer: rope,
    )


FAMILY = Family(
    keys=(*granite.FAMILY.keys, "position_embedding_type", "shared_intermediate_size", *_UNUSED),
    optional=lambda keys: llama.biases("q k v o", keys.flag("attention_bias")),
    sliding_window=lambda _: None,
    adjust=_adjust,
    modules={"shared_mlp.input_linear": ("gate", "up"), "shared_mlp.output_linear": ("down",)},
    defaults={"num_local_experts": 8, "layer_types": ["mamba"], "shared_intermediate_size": 1024},
    only={"num_local_experts": (0,)},
)
