"""Tokenizer folders as fine-tunes save them, generated at random."""

import itertools
import json

import tokenizers
import transformers
from tiny_models import save_tokenizer
from tokenizers import AddedToken, normalizers, pre_tokenizers

WORDS = ["zorp", "<|im_end|>", "<tool>", "zor", "New York", "the"]
FRAGMENTS = [
    *WORDS,
    "Hi",
    " ",
    " ",
    "\n",
    "\n\n",
    "12",
    " dog",
    "é",
    "e\u0301",
    "🦙",
    "'s",
    ".",
    "<s>",
    "</s>",
    "<|endoftext|>",
]
TEMPLATE = (
    "{% for m in messages %}<tool>{{ m.role }}\n{{ m.content }}{{ eos_token }} {% endfor %}"
    "{{ unk_token }}"
)


def save_digit_splitting_tokenizer(folder):
    """As SmolLM2's: the file splits digits off, and its class would not. Returns the file's."""
    model = tokenizers.Tokenizer.from_file(str(save_tokenizer(folder)))
    spec = json.loads(model.to_str())
    # Two spaces in place of the last merge. They stay together only before a digit split off.
    vocabulary, merges = spec["model"]["vocab"], spec["model"]["merges"]
    vocabulary["ĠĠ"] = vocabulary.pop("".join(merges[-1]))
    merges[-1] = ["Ġ", "Ġ"]
    model = tokenizers.Tokenizer.from_str(json.dumps(spec))
    model.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), model.pre_tokenizer]
    )
    model.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert vocabulary["ĠĠ"] in model.encode("x =  12").ids
    return model


def write_vocabulary(folder, rng, spm):
    """One of the formats. Returns its classes, and the model to save as tokenizer.json, if any."""
    form = rng.choice(["model", "model", "prepend", "metaspace", "bytes", "bytes", "merges"])
    if form in ("bytes", "merges"):
        model = tokenizers.Tokenizer.from_file(str(save_tokenizer(folder / "base", 700)))
        if form == "merges":
            model.model.save(str(folder))
            return ["GPT2Tokenizer", "Qwen2Tokenizer"], None
        if rng.random() < 0.5:
            model.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.Digits(True), model.pre_tokenizer]
            )
        return [
            "GPT2Tokenizer",
            "Qwen2TokenizerFast",
            "PreTrainedTokenizerFast",
            "LlamaTokenizerFast",
        ], model
    classes = ["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"]
    (folder / "tokenizer.model").write_bytes(spm)
    if form == "model":
        return classes, None
    model = transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer
    if form == "prepend":
        model.pre_tokenizer = None
        model.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif rng.random() < 0.5:
        model.normalizer = normalizers.NFKC()
    return classes, model


def write_folder(folder, rng, spm):
    classes, model = write_vocabulary(folder, rng, spm)
    config = {"tokenizer_class": rng.choice(classes), "chat_template": TEMPLATE}
    config |= {
        key: rng.random() < 0.5 for key in ("legacy", "add_prefix_space") if rng.random() < 0.6
    }
    families = ["llama", "mistral"] if "Llama" in classes[0] else ["llama", "qwen2", "qwen3"]
    (folder / "config.json").write_text(json.dumps({"model_type": rng.choice(families)}))
    added = {}
    for word in rng.sample(WORDS[:-1], rng.randrange(5)):
        flags = {
            flag: rng.random() < 0.25 for flag in ("lstrip", "rstrip", "single_word", "special")
        }
        normalized = not flags["special"] and word != "<|im_end|>" and rng.random() < 0.5
        added[word] = {"content": word, "normalized": normalized, **flags}
    ids = dict(zip(added, itertools.count(400 if "Llama" in classes[0] else 700)))
    named = {
        "eos_token": rng.choice(["<|im_end|>", "</s>"]),
        "pad_token": "<pad>",
        "unk_token": "<unk>",
    }
    if model:
        model.add_tokens([AddedToken(**fields) for fields in added.values()])
        model.save(str(folder / "tokenizer.json"))
        ids = {word: model.token_to_id(word) for word in added}
    if rng.random() < 0.5:
        own = model.get_added_tokens_decoder() if model else {}
        listed = {id_: token.__getstate__() for id_, token in own.items()}
        listed |= {ids[word]: fields for word, fields in added.items()}
        config |= named | {"added_tokens_decoder": listed}
        (folder / "special_tokens_map.json").write_text('{"eos_token": "<stale>"}')
    else:
        (folder / "added_tokens.json").write_text(json.dumps(ids))
        (folder / "special_tokens_map.json").write_text(json.dumps(named))
        config |= {"eos_token": "<stale>"}
    if rng.random() < 0.3:
        # transformers forgets those that this list lacks.
        config["additional_special_tokens"] = ["<tool>", "<s>", "</s>"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
