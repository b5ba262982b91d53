"""Small random models of the families with local windows, convolutions and recurrences.

Every feature is switched on, and windows are short enough for a test to pass them.
"""

import torch
from references import visible
from tiny_models import DEFAULTS

FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = 7
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
COMMON = {"num_hidden_layers": 3, "pad_token_id": 0}
GEMMA = {"head_dim": 16, "sliding_window": WINDOW, "tie_word_embeddings": True}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": DEFAULTS["vocab_size"],
    "final_logit_softcapping": 4.0,
}
# By name: the model's type, and its settings.
FAMILIES = {
    "olmo2": ("olmo2", {"attention_bias": True, "num_hidden_layers": 2}),
    "olmo3": (
        "olmo3",
        {
            "sliding_window": WINDOW,
            "layer_types": [SLIDING, FULL, SLIDING],
            "rope_parameters": {
                FULL: YARN | {"rope_theta": 500.0},
                SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "num_hidden_layers": 2,
            "head_dim": 32,
            "rope_parameters": YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.5},
        },
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "layer_types": [SLIDING, FULL, SLIDING],
            "query_pre_attn_scalar": 24,
            "rope_parameters": {
                FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            },
        },
    ),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", FULL, "conv"],
            "conv_bias": True,
            "intermediate_size": 130,
            "block_multiple_of": 32,
            "norm_eps": 1e-4,
        },
    ),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4_k_is_v": (
        "gemma4_text",
        GEMMA4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "attention_bias": True,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", FULL, "linear_attention"],
            "head_dim": 32,
            "attention_bias": True,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 24,
            "rope_parameters": YARN
            | {"rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
        },
    ),
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION = _TOWER | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
# By name: the multimodal type around it, and the settings of its vision tower.
WRAPPERS = {
    "ministral3": ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 8}),
    "gemma3": ("gemma3", _VISION),
    "gemma4": (
        "gemma4",
        _TOWER | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
    ),
    "qwen3_5": ("qwen3_5", _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
}


def text_config(name, **overrides):
    import transformers

    model_type, own = FAMILIES[name]
    return transformers.AutoConfig.for_model(model_type, **DEFAULTS | COMMON | own | overrides)


def new_model(folder, name, seed=0, *, multimodal=False, change=lambda model: None, **overrides):
    """Build one, `change` its weights, save it in `folder` and return it."""
    import transformers

    transformers.logging.disable_progress_bar()
    config, auto = text_config(name, **overrides), transformers.AutoModelForCausalLM
    if multimodal:
        wrapper, vision = WRAPPERS[name]
        config = transformers.AutoConfig.for_model(
            wrapper,
            text_config=config.to_dict(),
            vision_config=vision,
            tie_word_embeddings=config.tie_word_embeddings,
        )
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    _randomize(model, torch.Generator().manual_seed(seed))
    if name.startswith("gemma4"):  # its scores have no 1 / sqrt(head_dim): training puts that here
        for key, weight in model.named_parameters():
            weight.div_(4 if key.endswith("q_norm.weight") else 1)
    change(model)
    model.save_pretrained(folder)
    return model


def _randomize(model, generator):
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(noise / weight[0].numel() ** 0.5)
        elif name.endswith("layer_scalar"):
            weight.copy_(0.7 + 0.1 * noise)
        elif name.endswith("A_log"):  # heads that forget within a token, and within hundreds
            weight.copy_(torch.linspace(-5, 1, len(weight)))
        elif "norm" in name:  # around the family's own start, which is 0 or 1
            weight.add_(0.3 * noise)
        elif weight.ndim:
            weight.copy_(0.3 * noise)


def evicting_logits(model, ids, cache_size=None, n_sinks=0):
    """In transformers, where each attention layer sees only what the runner's cache would hold."""
    kinds = getattr(model.config, "layer_types", None) or [FULL] * len(model.model.layers)
    cache_size, hooks = cache_size or len(ids), []
    for layer, kind in zip(model.model.layers, kinds, strict=True):
        held = (min(cache_size, WINDOW - 1), 0) if kind == SLIDING else (cache_size, n_sinks)
        mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf)
        for position in range(len(ids)):
            mask[0, 0, position, visible(position, *held)] = 0

        def masked(module, args, kwargs, mask=mask):
            return args, kwargs | {"attention_mask": mask}

        if hasattr(layer, "self_attn"):
            hooks.append(layer.self_attn.register_forward_pre_hook(masked, with_kwargs=True))
    logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logits


def plain_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]
