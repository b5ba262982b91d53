"""Hugging Face's tokenizer.json, either byte-level or converted from SentencePiece."""

import json
from typing import Any

import tokenizers

from ane_llama.tokenizers.vocabulary import Special, sentencepiece_bytes, spaces_after_special

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and number the others from U+0100.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = {0x100 + i: byte for i, byte in enumerate(_INVISIBLE)}


class JsonVocabulary:
    def __init__(self, spec: dict[str, Any], config: dict[str, Any]) -> None:
        if "model" not in spec:
            raise ValueError('JSON with no "model"')
        decoders = {step["type"] for step in _steps(spec.get("decoder"))}
        if not decoders & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise ValueError("its decoder is neither byte-level nor SentencePiece's")
        self._byte_level = "ByteLevel" in decoders
        self._model = self._continuing = model = _build(spec)
        if not self._byte_level and not spaces_after_special(config):
            for step in _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer")):
                if step["type"] == "Prepend":
                    step.update(type="Sequence", normalizers=[])
                elif step["type"] == "Metaspace":
                    step.update(prepend_scheme="never")
            self._continuing = _build(spec)

        self._added = model.get_added_tokens_decoder()
        self.specials = {
            token.content: Special(id_, token.lstrip, token.rstrip)
            for id_, token in self._added.items()
            if token.special
        }
        self.size = max(model.get_vocab().values()) + 1
        probe = model.encode("a")
        self.bos_id = probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None
        self.stop_ids: tuple[int, ...] = ()

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        return (self._continuing if after_special else self._model).encode(text, add_special_tokens=False).ids

    def piece(self, id_: int) -> bytes:
        if id_ in self._added:
            return self._added[id_].content.encode()
        token = self._model.id_to_token(id_) or ""
        if self._byte_level:
            return token.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        return sentencepiece_bytes(token)


def _build(spec: dict[str, Any]) -> tokenizers.Tokenizer:
    # Files saved after training often keep its truncation and padding switched on.
    model = tokenizers.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
    model.encode_special_tokens = True
    return model


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or [stage]
