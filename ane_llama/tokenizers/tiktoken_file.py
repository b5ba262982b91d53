"""Llama 3's tiktoken ranks. The file holds neither the split pattern nor the special tokens."""

import base64
from typing import Any

import tiktoken

from ane_llama.tokenizers.vocabulary import Special, added_tokens

_RANKS, _SPECIALS = 128000, 256
_SPLIT = "|".join(
    (
        r"(?i:'(?:[stmd]|re|ve|ll))",  # contractions
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # a word, with the character before it
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # punctuation
        r"\s*[\r\n]+",
        r"\s+(?!\S)",  # leaves the last space to the next word
        r"\s+",
    )
)
_NAMED = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


class TiktokenVocabulary:
    def __init__(self, data: bytes, config: dict[str, Any]) -> None:
        ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, data.strip().splitlines())}
        if sorted(ranks.values()) != list(range(_RANKS)):
            raise ValueError(f"{len(ranks)} tiktoken ranks; only Llama 3's {_RANKS} have known split rules")
        self._encoding = tiktoken.Encoding("llama3", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
        reserved = (f"reserved_special_token_{i}" for i in range(_SPECIALS))
        self.specials = {
            f"<|{_NAMED.get(i) or next(reserved)}|>": Special(_RANKS + i) for i in range(_SPECIALS)
        } | added_tokens(config)
        self.size = max(token.id + 1 for token in self.specials.values())
        self.bos_id: int | None = _RANKS
        self.stop_ids: tuple[int, ...] = (_RANKS + 1, _RANKS + 8, _RANKS + 9)

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def piece(self, id_: int) -> bytes:
        return self._encoding.decode_single_token_bytes(id_) if id_ < _RANKS else b""
