"""Small tokenizers with the steps, added tokens and settings that each family publishes."""

import io
import json
from functools import cache

import sentencepiece
import tokenizers
import transformers
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

# The rules for splitting differ on these, and the vocabularies are trained to show it.
PIECES = [
    *("Hi", " dog", "camelCase", "HTTPServer", "it's", "'LL", "python", "Mathias", "a/b", "//\n"),
    *("12", "34567", " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", ".", "!?", "▁", "▁▁", "<b>"),
    *("é", "e\u0301", "x\u0301", "!\u0301", "नमस्ते", "สวัสดี", "日本語", "🦙", "\u00a0", "\0"),
]
CORPUS = [a + b for a in PIECES[:-1] for b in PIECES[:-1]]
CL100K = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GEMMA_WORDS = ("<mask>", "<unused0>", "<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "<b>", "▁▁")


def fragments(added):
    return [*PIECES, *added]


def words(*contents, normalized=False):
    return [AddedToken(content, normalized=normalized) for content in contents]


@cache
def trained(first, ignore_merges):
    """Its merges cross every pattern's borders, so another pattern gives other ids."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=ignore_merges))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer, model.decoder = to_bytes, decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=list(first),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    model.train_from_iterator(CORPUS, trainer)
    return model.to_str()


def byte_level(pattern, first=(), behavior="isolated", ignore_merges=False):
    model = tokenizers.Tokenizer.from_str(trained(first, ignore_merges))
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior, invert=behavior == "removed")
    model.pre_tokenizer = pre_tokenizers.Sequence([split, model.pre_tokenizer])
    return model


def starting_with(model, bos):
    special = [(bos, model.token_to_id(bos))]
    return processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special)


def olmo(folder):
    model = byte_level(CL100K, behavior="removed")
    model.add_tokens(words("|||PHONE_NUMBER|||"))
    model.add_special_tokens(["<|endoftext|>", "<|im_end|>", "<|pad|>"])
    model.model.save(str(folder))
    named = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    return model, named | {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False}


def ministral(folder):
    first = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]", "<pad>", "<SPECIAL_7>")
    model = byte_level(TEKKEN, first, ignore_merges=True)
    model.post_processor = starting_with(model, "<s>")
    (folder / "tekken.json").write_text('{"config": {}, "vocab": []}')
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return model, named | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}


def lfm2(folder):
    model = byte_level(CL100K, ("<|pad|>", "<|startoftext|>", "<|endoftext|>", "<|im_end|>"))
    model.add_tokens([*words("<think>"), *words("Mathias", "python", normalized=True)])
    trimming = processors.ByteLevel(trim_offsets=False)
    model.post_processor = processors.Sequence([trimming, starting_with(model, "<|startoftext|>")])
    named = {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
    return model, named | {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True}


def qwen(folder, pattern=QWEN3_5):
    model = byte_level(pattern)
    model.normalizer = normalizers.NFC()
    model.model.save(str(folder))
    model.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>"])
    model.add_tokens(words("<tool_call>", "<think>"))
    return model, {
        "tokenizer_class": "Qwen2Tokenizer",
        "add_bos_token": False,
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "unk_token": None,
        "additional_special_tokens": ["<|im_start|>", "<|im_end|>"],
        # The published tokenizer.json lacks the tokens for sound.
        "extra_special_tokens": {"image_token": "<|image_pad|>", "audio_token": "<|audio_pad|>"},
    }


@cache
def gemma_sentencepiece():
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        user_defined_symbols=list(GEMMA_WORDS[:-1]),
        bos_piece="<bos>",
        eos_piece="<eos>",
        minloglevel=2,
        **ids,
    )
    return model.getvalue()


def gemma(folder):
    (folder / "tokenizer.model").write_bytes(gemma_sentencepiece())
    source = transformers.GemmaTokenizer.from_pretrained(folder).backend_tokenizer
    spec = json.loads(source.to_str()) | {"added_tokens": [], "post_processor": None}
    model = tokenizers.Tokenizer.from_str(json.dumps(spec))
    model.add_special_tokens(["<pad>", "<eos>", "<bos>", "<unk>"])
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    return model, named | {"tokenizer_class": "GemmaTokenizer"}


def gemma3(folder):
    model, config = gemma(folder)
    model.add_tokens(words(*(word for word in GEMMA_WORDS if model.token_to_id(word))))
    model.add_special_tokens(["<start_of_turn>", "<end_of_turn>", "<image_soft_token>"])
    model.post_processor = starting_with(model, "<bos>")
    return model, config | {"add_bos_token": True, "image_token": "<image_soft_token>"}


def gemma4(folder):
    """Its files add no BOS."""
    model, config = gemma(folder)
    model.add_special_tokens(["<mask>", "<|turn>", "<turn|>", '<|"|>'])
    own = {"sot_token": "<|turn>", "eot_token": "<turn|>", "think_token": "<|think|>"}
    return model, config | {"model_specific_special_tokens": own, "mask_token": "<mask>"}


# By "model_type": what makes it, and the token that ends a turn.
FAMILIES = {
    **dict.fromkeys(("olmo2", "olmo3"), (olmo, "<|endoftext|>")),
    **dict.fromkeys(("ministral3", "mistral3"), (ministral, "</s>")),
    **dict.fromkeys(("gemma3", "gemma3_text"), (gemma3, "<end_of_turn>")),
    **dict.fromkeys(("gemma4", "gemma4_text"), (gemma4, "<turn|>")),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), (qwen, "<|im_end|>")),
    "lfm2": (lfm2, "<|im_end|>"),
}
CASES = [
    *((family, form) for family in FAMILIES for form in ("published", "saved again", "no class")),
    *(("qwen3_5", "Qwen2's split"), ("qwen3_5", "no tokenizer.json")),
    ("gemma3_text", "no tokenizer.json"),
]


def write(folder, family, form="published"):
    make = FAMILIES[family][0]
    model, config = qwen(folder, QWEN2) if form == "Qwen2's split" else make(folder)
    if form != "no tokenizer.json":
        model.save(str(folder / "tokenizer.json"))
    if make is not gemma4:
        listed = model.get_added_tokens_decoder().items()
        config["added_tokens_decoder"] = {id_: token.__getstate__() for id_, token in listed}
    if form == "no class":
        del config["tokenizer_class"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    if form == "saved again":  # as by every trainer, and by mlx-lm
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
