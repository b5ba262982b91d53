"""One tokenizer interface over every format, and text streamed token by token."""

import codecs
import hashlib
import io
import itertools
import logging
import re
import secrets
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers.chat_template import ChatTemplate
from ane_llama.tokenizers.form_learning import named_think_tags
from ane_llama.tokenizers.formats import Vocabulary
from ane_llama.tokenizers.reply_form import Tags
from ane_llama.tokenizers.settings import TokenizerSettings

log = logging.getLogger(__name__)

# Configs often name only one of the tokens that end a text or a turn.
_END_TOKENS = (
    *("</s>", "<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
    *("<end_of_turn>", "<turn|>"),
)
# Put before a special token's name, it keeps the name text. Digits come through all that a template
# does to a text, such as tojson or printing a dict, and nobody can type a number that they do not
# know. For encoding it becomes a lone surrogate, which no valid text holds.
_ESCAPE_DIGITS = f"{secrets.randbits(128):039d}"
_ESCAPE = "\ud800"
_SPARE_ROWS = 256  # heads are padded to a round size


def _any_of(names: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"


def _in_word(neighbours: str) -> bool:
    return any(
        c == "_" or c.isalnum() or unicodedata.category(c).startswith("M") for c in neighbours
    )


class Tokenizer:
    def __init__(
        self, vocabulary: Vocabulary, settings: TokenizerSettings, stored: dict[str, bytes]
    ) -> None:
        self.vocabulary = vocabulary
        self._stored = stored
        self._spare_share = settings.spare_share
        added = vocabulary.added
        self.files: tuple[Path, ...] = ()  # on disk
        self.vocab_size = self._rows = max(vocabulary.size, max(added, default=0) + 1)
        self.adds_space = vocabulary.adds_space
        self._ids = {token.content: id_ for id_, token in added.items()}
        specials = {token.content: id_ for id_, token in added.items() if token.special}
        self.special_names = {id_: name for name, id_ in specials.items()}
        self._before_special = re.compile(f"(?={_any_of(specials)})")
        words = {t.content: t.normalized for t in added.values() if not t.special}
        # As in transformers, normalized words are looked for last, between the other added tokens.
        self._late_words = re.compile(
            _any_of(word for word in words if words[word] and not vocabulary.finds_words)
        )
        early = [word for word in words if not words[word]]
        # By whether special tokens are read.
        self._added = {
            False: re.compile(_any_of(early)),
            True: re.compile(_any_of([*early, *specials])),
        }
        self.reads_specials = not settings.flag("split_special_tokens")
        if not self.reads_specials:
            self._added[True] = self._added[False]

        named = {key: token.content for key, token in settings.named.items()}
        self.bos_id = vocabulary.bos_id
        add_bos = settings.adds_bos
        if add_bos is not None:
            self.bos_id = specials.get(named.get("bos_token", ""), self.bos_id) if add_bos else None
        if settings.flag("add_eos_token"):
            log.info(
                '"add_eos_token" is for training, and is not applied: '
                "a prompt that has ended has no continuation."
            )
        ends = [
            specials[name] for name in (named.get("eos_token"), *_END_TOKENS) if name in specials
        ]
        self.stop_ids = tuple(dict.fromkeys((*vocabulary.stop_ids, *ends)))

        defaults = {"bos_token": vocabulary.bos_id, "eos_token": next(iter(self.stop_ids), None)}
        named = {key: added[id_].content for key, id_ in defaults.items() if id_ in added} | named
        self._named = named
        self.chat_template: ChatTemplate | None = None
        if settings.chat_template or settings.tool_template:
            self.chat_template = ChatTemplate(
                settings.chat_template, settings.tool_template, self, named
            )

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Ids with no BOS added. With `special`, the name of a special token becomes that token."""
        _check_unicode(text)
        return self.encode_escaped(text, special=special)

    def encode_prompt(self, text: str) -> list[int]:
        """Ids with special tokens read, and exactly one leading BOS where the model uses one."""
        ids = self.encode(text, special=True)
        return self.with_bos(list(itertools.dropwhile(lambda id_: id_ == self.bos_id, ids)))

    def named_id(self, name: str) -> int | None:
        """Of a token such as "bos_token", whether or not prompts use it."""
        return self._ids.get(self._named.get(name, ""))

    def think_tags(self) -> list[Tags]:
        """Those around reasoning that its chat template or its added tokens name."""
        sources = self.chat_template.all_sources if self.chat_template else ""
        return named_think_tags(" ".join([sources, *self.added_names().values()]))

    def added_names(self) -> Mapping[int, str]:
        return {id_: token.content for id_, token in self.vocabulary.added.items()}

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def escape(self, text: str) -> str:
        """Mark the special tokens typed in `text`, so that `encode_escaped` keeps them as text."""
        _check_unicode(text)
        return self._before_special.sub(_ESCAPE_DIGITS, text)

    def unescape(self, text: str) -> str:
        return text.replace(_ESCAPE_DIGITS, "")

    def encode_escaped(
        self, text: str, *, continuing: bool = False, special: bool = True
    ) -> list[int]:
        text = text.replace(_ESCAPE_DIGITS, _ESCAPE)
        ids: list[int] = []
        for outer in self._split(text, self._added[special]):
            for part in [outer] if isinstance(outer, int) else self._split(outer, self._late_words):
                if isinstance(part, int):
                    ids.append(part)
                else:
                    ids += self.vocabulary.encode(part.replace(_ESCAPE, ""), first=not continuing)
                continuing = True
        highest = max(ids, default=0)
        if highest >= self._rows:
            raise AneLlamaError(
                f"the token {self.vocabulary.added[highest].content} has id {highest}, and the "
                f"model has only {self._rows} rows: it was added to the tokenizer alone. Leave it "
                "out, or resize the embedding."
            )
        return ids

    def _split(self, text: str, names: re.Pattern[str]) -> Iterator[str | int]:
        """The ids of the added tokens in a text, and the runs of text around them."""
        done = 0
        for match in names.finditer(text):
            start, end = match.span()
            id_ = self._ids[match[0]]
            token = self.vocabulary.added[id_]
            before, after = text[start - 1 : start], text[end : end + 1]
            if token.special and before == _ESCAPE:
                continue
            if token.single_word and _in_word(before + after):
                continue
            yield text[done:start].rstrip() if token.lstrip else text[done:start]
            yield id_
            done = end
            while token.rstrip and text[done : done + 1].isspace():
                done += 1
        yield text[done:]

    def token_bytes(self, id_: int) -> bytes:
        """The bytes that a token prints: none for a special token or a spare row of the head."""
        known = 0 <= id_ < self.vocabulary.size or id_ in self.vocabulary.added
        if not known or id_ in self.special_names:
            return b""
        return self.vocabulary.token_bytes(id_)

    def decode(self, ids: Iterable[int]) -> str:
        stream = TextStream(self, ())
        return "".join(map(stream.push, ids)) + stream.flush()

    def spelled(self, ids: Iterable[int]) -> str:
        """The text, with special tokens by their names."""
        stream, names = TextStream(self, ()), self.special_names
        return "".join(names.get(id_) or stream.push(id_) for id_ in ids) + stream.flush()

    def fit_to(self, rows: int) -> None:
        """Refuse another model's tokenizer. An added token with no row fails only when used."""
        spare = max(_SPARE_ROWS, rows * self._spare_share)
        rowless = range(rows, self.vocabulary.size)
        lacks_words = any(id_ not in self.vocabulary.added for id_ in rowless)
        if lacks_words or rows > self.vocab_size + spare:
            raise AneLlamaError(
                f"The tokenizer has {self.vocab_size} tokens and the model has {rows}, so it "
                "belongs to another model. Give the model's own with `tokenizer`."
            )
        self._rows = rows

    def digests(self) -> dict[str, str]:
        """Of its files, not of their zip, whose bytes depend on the machine's zlib."""
        return {name: hashlib.sha256(data).hexdigest() for name, data in self._stored.items()}

    def pack(self) -> bytes:
        """A zip of the files as they were read: `tokenizer`, and its companions by name."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in sorted(self._stored.items()):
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
        raise AneLlamaError(
            f"Character {error.start} of the text is not valid. Give it as UTF-8."
        ) from error
