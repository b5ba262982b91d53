"""Small random models built by transformers, and a tokenizer that fits them."""

import itertools
import json
import re
from pathlib import Path

import tokenizers
import torch

VOCAB_SIZE = 320
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin|>"]  # ids 0 to 3
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DEFAULTS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 3,
    "eos_token_id": 0,
    "tie_word_embeddings": False,
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
HYBRID = {"num_local_experts": 0, "layer_types": ["attention"] * 2, "shared_intermediate_size": 32}
FAMILY_DEFAULTS = {
    "mistral": {"sliding_window": None},
    "qwen3": {"head_dim": 32},
    "granite": GRANITE,
    "granitemoehybrid": GRANITE | HYBRID | {"position_embedding_type": "rope"},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": None},
    "phi3": {"pad_token_id": None},
}
META_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{x}_proj": f"w{x}" for x in "qkvo"},
    **{f".{x}_norm": f".{x}_norm_fn" for x in "qk"},
}


def hf_model(folder, family="llama", seed=0, **config_overrides):
    """Build a model of any family that loads, save it in `folder` and return it."""
    import transformers

    transformers.logging.disable_progress_bar()
    settings = DEFAULTS | FAMILY_DEFAULTS.get(family, {}) | config_overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 2:
            weight.copy_(noise / weight.shape[1] ** 0.5)
        else:
            weight.copy_(0.3 * noise + ("norm" in name))
    model.save_pretrained(folder)
    return model


def meta_state(model, interleave=True):
    """The weights under Meta's names, and if `interleave` with Q and K rows in Meta's order."""
    head_dim = model.model.layers[0].self_attn.head_dim
    order = torch.tensor([i // 2 + i % 2 * head_dim // 2 for i in range(head_dim)])
    state = {}
    for name, weight in model.state_dict().items():
        if interleave and re.search(r"\.[qk]_(proj|norm)", name):
            weight = torch.cat([head[order] for head in weight.split(head_dim)])
        for old, new in META_NAMES.items():
            name = name.replace(old, new)
        state[name] = weight.clone()
    return state


def save_meta(model, folder, interleave=True, **params_overrides):
    """Write model.pth and params.json, and return both. An override of None removes the key.

    `interleave=False` without `use_hf_rope=True` plants the wrong Q/K order.
    """
    config = model.config
    params = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
    }
    if config.model_type == "qwen2":
        params |= {"attention_qkv_bias": True}
    if config.model_type == "qwen3":
        params |= {"head_dim": config.head_dim, "use_qk_norm": True, "qk_norm_before_rope": True}
    params = {key: value for key, value in (params | params_overrides).items() if value is not None}
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(meta_state(model, interleave), folder / "model.pth")
    (folder / "params.json").write_text(json.dumps(params))
    return folder / "model.pth", folder / "params.json"


def save_tokenizer(folder, vocab_size=VOCAB_SIZE, bos=False, chat_template=CHAT_TEMPLATE):
    """Write a byte-level tokenizer of 260 to 989 ids, and return the path of its tokenizer.json."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    letters = "etaoinsĠhrdlcumwfgypbvkjxqz"
    merges = list(itertools.product(letters, repeat=2))[: vocab_size - 256 - len(SPECIALS)]
    pieces = [*SPECIALS, *sorted(byte_level.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges)
    )
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|begin|> $A", special_tokens=[("<|begin|>", 3)]
        )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin|>",
        "eos_token": "<|endoftext|>",
        "chat_template": "{{ bos_token }}" + chat_template
        if bos and chat_template
        else chat_template,
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tokenizer.json"
