"""A digest is stored only if it gives the tokenizer's ids."""

from ane_llama.tokenizers.digest.reading_steps import words_of
from ane_llama.tokenizers.digest.reading_words import WordModel
from ane_llama.tokenizers.digest.record import Digest, Undigestible
from ane_llama.tokenizers.digest.writing import write_digest
from ane_llama.tokenizers.tokenizer import Tokenizer

# One for each kind of text that tokenizers treat differently.
_SAMPLES = (
    "The dog's owner said: \"I'LL be back\", and wasn't.",
    " two  spaces,   three\tand a tab ",
    "\n\nif (x >= 10) {\r\n    y_1 = a/b;\n}\n",
    "x =  1234567.89, \u00bd \u0663\u0664 \u2167",
    "caf\u00e9 cafe\u0301 q\u0307\u0323 \ufb01n \u212b \u2581mark\u00a0\u3000end",
    "\u4e16\u754c\u3001\ud55c\uae00 \u0939\u093f\u0928\u094d\u0926\u0940 \u043c\u0438\u0440",
    "\U0001f999\U0001f468\u200d\U0001f469 \u2764\ufe0f\x01",
)


def checked_digest(tokenizer: Tokenizer) -> Digest:
    """Raises Undigestible."""
    digest = write_digest(tokenizer)
    model = WordModel(digest)
    for text in _SAMPLES:
        for first in (True, False):
            ids: list[int] = []
            for word in words_of(digest, text, first):
                ids += [word] if isinstance(word, int) else model.encode(word)
            if ids != tokenizer.vocabulary.encode(text, first=first):
                raise Undigestible(f"a rule that gives other ids for {text!r}")
    return digest
