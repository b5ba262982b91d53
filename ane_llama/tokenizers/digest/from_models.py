"""The steps and the model of the two formats that are both named tokenizer.model."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from sentencepiece import sentencepiece_model_pb2

from ane_llama.tokenizers.digest import characters
from ane_llama.tokenizers.digest.from_json import split
from ane_llama.tokenizers.digest.patterns import add_literal, add_pattern
from ane_llama.tokenizers.digest.record import NO_ID, Digest, Step, Undigestible
from ane_llama.tokenizers.formats import LLAMA3_SPLIT, SentencePieceVocabulary, TiktokenVocabulary

_SPACE_MARK = "▁"
_UNKNOWN_PENALTY = 10  # SentencePiece scores an unknown character this far below any piece


def add_tiktoken_rules(digest: Digest, vocabulary: TiktokenVocabulary) -> None:
    pattern = add_pattern(digest, LLAMA3_SPLIT, characters.class_in_tiktoken)
    digest.fields["steps"] = [split(pattern, "Removed", invert=True)]
    digest.fields["model"] = {"kind": "ranks", "whole_words": True, "starts_from_bytes": True}
    digest.arrays["ranks"] = np.arange(vocabulary.size, dtype=np.int32)


def add_sentencepiece_rules(digest: Digest, vocabulary: SentencePieceVocabulary) -> None:
    processor = vocabulary.model if vocabulary.scheme is None else vocabulary.bare
    messages: Any = sentencepiece_model_pb2  # whose classes are made as it is imported
    proto = messages.ModelProto.FromString(processor.serialized_model_proto())
    if proto.trainer_spec.treat_whitespace_as_suffix:
        raise Undigestible("treat_whitespace_as_suffix")
    steps: list[Step] = []
    if vocabulary.scheme in ("always", "first"):
        where = {"unless": [" ", _SPACE_MARK], "first_only": vocabulary.scheme == "first"}
        steps.append({"step": "prepend", "text": " ", **where})
    digest.fields["steps"] = [*steps, *_normalizer(digest, proto.normalizer_spec)]
    _add_pieces(digest, proto)


def _normalizer(digest: Digest, spec: Any) -> Iterator[Step]:
    """It leaves a space for the mark, as the tokens' texts have one."""

    def replace(source: str, text: str) -> Step:
        pattern = add_pattern(digest, source, characters.class_in_tokenizers)
        return {"step": "replace", "pattern": pattern, "text": text}

    prefix = [{"step": "prepend", "text": " "}] * spec.add_dummy_prefix
    if not spec.remove_extra_whitespaces:
        yield from prefix
    if rules := spec.precompiled_charsmap:
        (size,) = struct.unpack_from("<I", rules)
        digest.arrays["rewrite_trie"] = np.frombuffer(rules[4 : 4 + size], "<u4")
        digest.arrays["rewrite_texts"] = np.frombuffer(rules[4 + size :], np.uint8)
        yield {"step": "rewrite"}
    if spec.remove_extra_whitespaces:
        yield from (replace(r"\A +", ""), replace("  +", " "), *prefix)
    yield {"step": "replace", "pattern": add_literal(digest, _SPACE_MARK), "text": " "}
    if spec.remove_extra_whitespaces:
        yield replace(r" +\z", "")


def _add_pieces(digest: Digest, proto: Any) -> None:
    trainer, types = proto.trainer_spec, proto.SentencePiece
    kind = {trainer.BPE: "ranks", trainer.UNIGRAM: "unigram"}.get(trainer.model_type)
    if kind is None:
        raise Undigestible("a SentencePiece model that is neither BPE nor unigram")
    pieces = list(proto.pieces)
    scores = np.array([piece.score for piece in pieces], np.float32)
    kinds = np.array([piece.type for piece in pieces])
    can_occur = np.array([" " not in piece.piece for piece in pieces])
    is_whole = (kinds == types.USER_DEFINED) & can_occur
    is_piece = ((kinds == types.NORMAL) & can_occur) | is_whole

    ranks = np.unique(-scores, return_inverse=True)[1]
    digest.arrays["ranks"] = np.where(is_piece, ranks, NO_ID).astype(np.int32)
    digest.arrays["unsplit"] = np.flatnonzero(is_whole).astype(np.int32)
    if trainer.byte_fallback:
        ids = {piece.piece: id_ for id_, piece in enumerate(pieces) if piece.type == types.BYTE}
        digest.arrays["byte_ids"] = np.array([ids[f"<0x{b:02X}>"] for b in range(256)], np.int32)
    unknown_id = int(np.flatnonzero(kinds == types.UNKNOWN)[0])
    digest.fields["model"] = {"kind": kind, "unknown_id": unknown_id, "fuses_unknown": True}
    if kind == "unigram":
        least = scores[kinds == types.NORMAL].min()
        # Above 0, so that a user's piece beats any division of it.
        scores[is_whole] = [
            0.1 * (len(pieces[i].piece.encode()) - 1) for i in is_whole.nonzero()[0]
        ]
        scores[unknown_id] = least - _UNKNOWN_PENALTY
        digest.arrays["scores"] = scores
