"""Text to ids and back, for SentencePiece, tiktoken and tokenizer.json files."""

from ane_llama.tokenizers.chat_template import ChatTemplate
from ane_llama.tokenizers.loading import (
    TOKENIZER_FILES,
    find_tokenizer,
    load_tokenizer,
    unpack_tokenizer,
)
from ane_llama.tokenizers.tokenizer import TextStream, Tokenizer

__all__ = [
    "TOKENIZER_FILES",
    "ChatTemplate",
    "TextStream",
    "Tokenizer",
    "find_tokenizer",
    "load_tokenizer",
    "unpack_tokenizer",
]
