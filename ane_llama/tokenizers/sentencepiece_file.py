"""SentencePiece models: Llama 2, TinyLlama, Mistral and llama2.c."""

from typing import Any

from sentencepiece import SentencePieceProcessor

from ane_llama.tokenizers.vocabulary import Special, added_tokens, sentencepiece_bytes, spaces_after_special

# Protobuf merges appended fields into a message. These bytes are normalizer_spec { add_dummy_prefix: false }.
_NO_LEADING_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceVocabulary:
    def __init__(self, data: bytes, config: dict[str, Any]) -> None:
        self._model = self._continuing = model = SentencePieceProcessor(model_proto=data)
        if not spaces_after_special(config):
            self._continuing = SentencePieceProcessor(model_proto=data + _NO_LEADING_SPACE)
        count = model.vocab_size()
        controls = (id_ for id_ in range(count) if model.is_control(id_) or model.is_unknown(id_))
        self.specials = {model.id_to_piece(id_): Special(id_) for id_ in controls}
        self.specials |= {name: token for name, token in added_tokens(config).items() if token.id >= count}
        self.size = max(count, *(token.id + 1 for token in self.specials.values()))
        self.bos_id = model.bos_id() if model.bos_id() >= 0 else None
        # BOS begins another document, which is how llama2.c's stories end.
        self.stop_ids = tuple(id_ for id_ in (model.eos_id(), model.bos_id()) if id_ >= 0)

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        return (self._continuing if after_special else self._model).encode(text)

    def piece(self, id_: int) -> bytes:
        return sentencepiece_bytes(self._model.id_to_piece(id_)) if id_ < self._model.vocab_size() else b""
