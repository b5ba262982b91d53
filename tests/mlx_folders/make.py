"""Write the folders here, and their logits, with mlx-lm. It is no dependency of the tests.

The models are random. Last run with mlx 0.32.5 and mlx-lm 0.32.2: `python make.py`, in this folder.
"""

import json
from importlib import import_module
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm import utils
from mlx_lm.tuner.utils import linear_to_lora_layers

IDS = [5, 17, 3, 30, 3, 12, 0, 21]
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 64}
LLAMA_RECIPE = {
    "embed_tokens": {"bits": 6, "group_size": 32},
    "q_proj": {"bits": 3, "group_size": 32},
    "k_proj": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    "v_proj": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
    "o_proj": {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    "gate_proj": {"bits": 2, "group_size": 32},
    "down_proj": {"bits": 5, "group_size": None},  # as mlx-lm's own recipes leave it
}
QWEN = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "intermediate_size": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100, "partial_rotary_factor": 0.25},
}


def with_noise(weights, size):
    return tree_map(lambda x: (x + size * mx.random.normal(x.shape)).astype(mx.bfloat16), weights)


def save_base(name, config, recipe):
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(json.loads(json.dumps(config))))
    model.update(with_noise(model.parameters(), 0.2))
    model, config = utils.quantize_model(
        model, config, 32, 4, quant_predicate=lambda path, _: recipe.get(path.split(".")[-1], True)
    )
    utils.save_model(name, model)
    utils.save_config(config, Path(name, "config.json"))
    Path(name, "model.safetensors.index.json").unlink()  # to save space
    return logits(name)


def save_adapter(base, kind, keys):
    """As mlx_lm.lora does, with noise in place of training."""
    name, parameters = f"{base}-{kind}", {"rank": 2, "scale": 3.0, "dropout": 0.0, "keys": keys}
    model, _ = utils.load_model(Path(base))
    model.freeze()
    linear_to_lora_layers(model, 2, parameters, use_dora=kind == "dora")
    weights = dict(tree_flatten(with_noise(model.trainable_parameters(), 0.1)))
    Path(name).mkdir(exist_ok=True)
    mx.save_safetensors(f"{name}/adapters.safetensors", weights)
    config = {"model": base, "adapter_path": name, "fine_tune_type": kind, "num_layers": 2}
    utils.save_config(config | {"lora_parameters": parameters}, Path(name, "adapter_config.json"))
    return logits(base, name)


def logits(base, adapter=None):
    model, _ = utils.load_model(Path(base))
    if adapter:
        utils.load_adapters(model, adapter)
    model.set_dtype(mx.float32)
    return model(mx.array([IDS]))[0]


mx.random.seed(0)
qwen = {"model_type": "qwen3_5", "text_config": QWEN}
in_qwen = ["language_model.model.embed_tokens", "linear_attn.in_proj_qkv", "self_attn.q_proj"]
results = {
    "ids": mx.array(IDS),
    "llama": save_base("llama", LLAMA, LLAMA_RECIPE),
    "llama-lora": save_adapter("llama", "lora", ["model.embed_tokens", "mlp.down_proj"]),
    "qwen3_5": save_base("qwen3_5", qwen, {"embed_tokens": False}),
    "qwen3_5-dora": save_adapter("qwen3_5", "dora", in_qwen),
}
mx.save_safetensors("logits.safetensors", results)
