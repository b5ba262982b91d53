"""Write a Hugging Face folder as a GGUF, by the rules of llama.cpp's converter."""

import json
import re

import gguf
import sentencepiece
from gguf import TokenType
from safetensors.torch import load_file

NAMES = {
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.gate_up": "ffn_up",
    "mlp.": "ffn_",
    "_proj": "",
}


def piece_type(model, id_):
    if model.is_unknown(id_):
        return TokenType.UNKNOWN
    if model.is_control(id_):
        return TokenType.CONTROL
    return TokenType.BYTE if model.is_byte(id_) else TokenType.NORMAL


def add_tokenizer(writer, folder, rows, pre):
    if (folder / "tokenizer.model").exists():
        model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        ids = range(len(model))
        writer.add_tokenizer_model("llama")
        writer.add_token_list([model.id_to_piece(i) for i in ids])
        writer.add_token_scores([model.get_score(i) for i in ids])
        writer.add_token_types([piece_type(model, i) for i in ids])
    elif (folder / "tokenizer.json").exists():
        spec = json.loads((folder / "tokenizer.json").read_text())
        names = [f"[PAD{id_}]" for id_ in range(rows)]
        kinds = [TokenType.UNUSED] * rows
        for token, id_ in spec["model"]["vocab"].items():
            names[id_], kinds[id_] = token, TokenType.NORMAL
        for token in spec["added_tokens"]:
            names[token["id"]] = token["content"]
            kinds[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(names)
        writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def save_gguf(folder, path, kind="F32", pre="gpt-2", keys=(), extra=(), **options):
    config = json.loads((folder / "config.json").read_text())
    rope, arch = config.get("rope_parameters", config), config["model_type"]
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, arch, **options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    for key, value in dict(keys).items():
        name = key if key.startswith(("general.", "tokenizer.")) else f"{arch}.{key}"
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    add_tokenizer(writer, folder, config["vocab_size"], pre)
    for name, tensor in (load_file(folder / "model.safetensors") | dict(extra)).items():
        if arch in ("llama", "granite", "smollm3") and re.search(r"\.[qk]_proj", name):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for old, new in NAMES.items():
            name = name.replace(old, new)
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
