"""What each tokenizer format provides, and the parts of tokenizer_config.json that they share."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Special:
    id: int
    lstrip: bool = False  # it swallows the whitespace before it
    rstrip: bool = False


class Vocabulary(Protocol):
    size: int
    specials: dict[str, Special]
    bos_id: int | None  # what the format starts prompts with, unless tokenizer_config.json says otherwise
    stop_ids: tuple[int, ...]

    def encode(self, text: str, *, after_special: bool) -> list[int]:
        """Ids of plain text, in which the name of a special token is text too."""

    def piece(self, id_: int) -> bytes:
        """The bytes of an ordinary token."""


def added_tokens(config: dict[str, Any]) -> dict[str, Special]:
    return {
        token["content"]: Special(int(id_), token.get("lstrip", False), token.get("rstrip", False))
        for id_, token in (config.get("added_tokens_decoder") or {}).items()
    }


def spaces_after_special(config: dict[str, Any]) -> bool:
    """Whether a SentencePiece-style model puts its leading space after each special token too."""
    return bool(config.get("legacy", "tokenizer_class" not in config))


def sentencepiece_bytes(piece: str) -> bytes:
    if len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">"):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
