"""One tokenizer interface over every format, and text streamed token by token."""

import codecs
import io
import re
import zipfile
from collections.abc import Iterable
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.chat_template import ChatTemplate
from ane_llama.tokenizers.formats import Vocabulary

# Configs often name only one of the tokens that end a text or a turn.
_END_TOKENS = ("</s>", "<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
# Put before a special token's name, it keeps the name text. No valid string holds a lone surrogate.
_ESCAPE = "\ud800"


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, config: dict[str, Any], files: dict[str, bytes]) -> None:
        self._vocabulary, self._files = vocabulary, files
        specials = vocabulary.specials
        names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
        self._special = re.compile(f"(?<!{_ESCAPE})({names})")
        self._before_special = re.compile(f"(?={names})")
        by_id = {token.id: name for name, token in specials.items()}
        named = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

        self.vocab_size = vocabulary.size
        self.bos_id = vocabulary.bos_id
        if config.get("add_bos_token") is False:
            self.bos_id = None
        elif config.get("add_bos_token") and named.get("bos_token") in specials:
            self.bos_id = specials[named["bos_token"]].id
        ends = [specials[name].id for name in (named.get("eos_token"), *_END_TOKENS) if name in specials]
        self.stop_ids = tuple(dict.fromkeys((*vocabulary.stop_ids, *ends)))
        self._silent = frozenset(by_id)
        self.adds_space = b"".join(map(self.token_bytes, self.encode("a"))).startswith(b" ")

        defaults = {"bos_token": vocabulary.bos_id, "eos_token": next(iter(self.stop_ids), None)}
        named = {key: by_id[id_] for key, id_ in defaults.items() if id_ in by_id} | named
        template = config.get("chat_template")
        self.chat_template = ChatTemplate(template, self, named) if template else None

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Ids with no BOS added. With `special`, the name of a special token becomes that token."""
        _check_unicode(text)
        return self.encode_escaped(text) if special else self._vocabulary.encode(text, after_special=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Ids with special tokens read, and exactly one leading BOS where the model uses one."""
        while (typed := self._special.match(text)) and self._vocabulary.specials[typed[0]].id == self.bos_id:
            text = text[typed.end() :]
        return self.with_bos(self.encode(text, special=True))

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def escape(self, text: str) -> str:
        """Mark the special tokens typed in `text`, so that `encode_escaped` keeps them as text."""
        _check_unicode(text)
        return self._before_special.sub(_ESCAPE, text)

    def encode_escaped(self, text: str, *, continuing: bool = False) -> list[int]:
        parts = self._special.split(text)
        specials = [self._vocabulary.specials[name] for name in parts[1::2]]
        ids = []
        for before, part, after in zip([None, *specials], parts[::2], [*specials, None], strict=True):
            part = part.lstrip() if before and before.rstrip else part
            part = part.rstrip() if after and after.lstrip else part
            ids += self._vocabulary.encode(part.replace(_ESCAPE, ""), after_special=continuing or bool(before))
            ids += [after.id] if after else []
        return ids

    def token_bytes(self, id_: int) -> bytes:
        """The bytes that a token prints: none for a special token or a spare row of the head."""
        return self._vocabulary.token_bytes(id_) if 0 <= id_ < self.vocab_size and id_ not in self._silent else b""

    def decode(self, ids: Iterable[int]) -> str:
        stream = TextStream(self, ())
        return "".join(map(stream.push, ids)) + stream.flush()

    def check_fits(self, model_vocab_size: int) -> None:
        # Heads are padded to a round size: Qwen2.5-7B has 399 spare rows.
        if not 0 <= model_vocab_size - self.vocab_size <= max(256, model_vocab_size // 100):
            raise AneLlamaError(
                f"The tokenizer has {self.vocab_size} tokens and the model has {model_vocab_size}, so it "
                "belongs to another model. Give the model's own with `tokenizer`."
            )

    def pack(self) -> bytes:
        """A zip of the files as they were read: `tokenizer`, and its companions under their own names."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in sorted(self._files.items()):
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()


class TextStream:
    """The text that follows a prompt, one token at a time. Partial characters are held back."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drop_space = tokenizer.adds_space
        for id_ in prompt_ids:
            self.push(id_)

    def push(self, id_: int) -> str:
        data = self._tokenizer.token_bytes(int(id_))
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AneLlamaError(f"Character {error.start} of the text is not valid. Give it as UTF-8.") from error
