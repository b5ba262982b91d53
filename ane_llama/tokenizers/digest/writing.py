"""What every format's digest has: the tokens' texts, and the added tokens."""

from typing import Any

import numpy as np
from tokenizers import AddedToken

from ane_llama.tokenizers.digest.characters import word_class
from ane_llama.tokenizers.digest.from_json import add_json_rules
from ane_llama.tokenizers.digest.from_models import add_sentencepiece_rules, add_tiktoken_rules
from ane_llama.tokenizers.digest.record import NO_ID, Digest
from ane_llama.tokenizers.formats import JsonVocabulary, SentencePieceVocabulary, TiktokenVocabulary
from ane_llama.tokenizers.tokenizer import Tokenizer

_FLAGS = ("special", "single_word", "lstrip", "rstrip")


def write_digest(tokenizer: Tokenizer) -> Digest:
    """Raises Undigestible."""
    digest, vocabulary = Digest(), tokenizer.vocabulary
    if isinstance(vocabulary, JsonVocabulary):
        add_json_rules(digest, vocabulary)
    elif isinstance(vocabulary, SentencePieceVocabulary):
        add_sentencepiece_rules(digest, vocabulary)
    else:
        assert isinstance(vocabulary, TiktokenVocabulary)
        add_tiktoken_rules(digest, vocabulary)
    _add_texts(digest, tokenizer)

    added = sorted(vocabulary.added.items())
    if any(token.single_word for _, token in added):
        digest.arrays["word_class"] = word_class()
    digest.fields |= {
        "added": [_added(tokenizer, id_, token) for id_, token in added if token.content],
        "bos_id": NO_ID if tokenizer.bos_id is None else tokenizer.bos_id,
        "stop_ids": list(tokenizer.stop_ids),
        "adds_space": tokenizer.adds_space,
    }
    return digest


def _add_texts(digest: Digest, tokenizer: Tokenizer) -> None:
    vocabulary, arrays = tokenizer.vocabulary, digest.arrays
    ids = range(tokenizer.vocab_size)
    known = (id_ < vocabulary.size or id_ in vocabulary.added for id_ in ids)
    texts = [vocabulary.token_bytes(id_) if is_known else b"" for id_, is_known in enumerate(known)]
    arrays["texts"] = np.frombuffer(b"".join(texts), np.uint8)
    arrays["text_starts"] = np.cumsum([0, *map(len, texts)], dtype=np.int32)

    pieces = set(np.flatnonzero(arrays.get("ranks", np.zeros(0)) != NO_ID).tolist())
    by_text = sorted(filter(texts.__getitem__, ids), key=lambda i: (texts[i], i not in pieces))
    arrays["by_text"] = np.array(by_text, np.int32)
    if "unsplit" in arrays:
        arrays["unsplit"] = np.array(sorted(arrays["unsplit"], key=texts.__getitem__), np.int32)


def _added(tokenizer: Tokenizer, id_: int, token: AddedToken) -> dict[str, Any]:
    entry: dict[str, Any] = {"id": id_, "text": token.content}
    entry |= {flag: True for flag in _FLAGS if getattr(token, flag)}
    vocabulary = tokenizer.vocabulary
    if tokenizer.reads_specials if token.special else not token.normalized:
        entry["pass"] = 1
    if token.normalized and isinstance(vocabulary, JsonVocabulary):
        normalizer = vocabulary.model.normalizer
        entry["normalized"] = (
            normalizer.normalize_str(token.content) if normalizer else token.content
        )
    elif token.normalized and not token.special:
        entry["pass"] = 2
    return entry
