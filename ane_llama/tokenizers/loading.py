"""Find a tokenizer's files, and tell its format by their content."""

import io
import json
import logging
import re
import zipfile
import zlib
from pathlib import Path

from ane_llama.errors import AneLlamaError
from ane_llama.files import (
    decode_text,
    matching,
    named,
    parse_json,
    read_bytes,
    read_json,
    refuse_failed_download,
)
from ane_llama.tokenizers.formats import (
    JsonVocabulary,
    SentencePieceVocabulary,
    TiktokenVocabulary,
    Vocabulary,
    is_byte_level,
    json_from_merges,
)
from ane_llama.tokenizers.settings import (
    COMPANIONS,
    CONFIG,
    MODEL_CONFIG,
    TEMPLATE_FILES,
    TokenizerSettings,
)
from ane_llama.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

TOKENIZER_JSON = "tokenizer.json"
_MAIN_FILES = (TOKENIZER_JSON, "tokenizer.model", "tok*.model")
_VOCAB = "vocab.json"
_MERGES = "merges.txt"
TOKENIZER_FILES = (*_MAIN_FILES, _VOCAB, _MERGES, *COMPANIONS)

_MODEL_KEYS = ("model_type", "tokenizer_class")  # all of config.json that bears on the tokenizer
_TIKTOKEN_START = re.compile(rb"[A-Za-z0-9+/]+=* \d+\s")  # a token in base64, and its rank
_SENTENCEPIECE_START = re.compile(rb"\n.\n", re.DOTALL)  # protobuf's tags of a piece and its text


def load_tokenizer(path: str | Path) -> Tokenizer:
    """Load a file, or the tokenizer in a folder."""
    path = Path(path)
    tokenizer = find_tokenizer(path) if path.is_dir() else _read(path, _companions(path.parent))
    if tokenizer is None:
        raise AneLlamaError(
            f"{path} has no tokenizer.json or tokenizer.model. Give the tokenizer's file."
        )
    return tokenizer


def find_tokenizer(folder: Path, changes: Path | None = None) -> Tokenizer | None:
    """`changes` is an adapter's folder: it may hold a tokenizer, or only settings or templates."""
    companions = _companions(folder)
    newer = _companions(changes) if changes else {}
    main = _main_file(changes) if changes else None
    if main:
        kept = {name: file for name, file in companions.items() if name == MODEL_CONFIG}
        return _read(main, newer | kept)
    main = _main_file(folder)
    if main is None:
        return None
    if _has_default_template(newer):
        companions = {name: file for name, file in companions.items() if name not in TEMPLATE_FILES}
    return _read(main, companions | newer)


def _companions(folder: Path) -> dict[str, Path]:
    found = {name: named(folder, name) for name in COMPANIONS}
    return {name: file for name, file in found.items() if file}


def _has_default_template(companions: dict[str, Path]) -> bool:
    if any(TEMPLATE_FILES.get(name) == "default" for name in companions):
        return True
    return CONFIG in companions and "chat_template" in read_json(companions[CONFIG])


def _main_file(folder: Path) -> Path | None:
    patterns = (*_MAIN_FILES, _VOCAB) if named(folder, _MERGES) else _MAIN_FILES
    for pattern in patterns:
        found = matching(folder, pattern)
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(file.name for file in found)
            log.warning("%s holds several tokenizers (%s).", folder, names)
    return None


def unpack_tokenizer(data: bytes) -> Tokenizer:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name: archive.read(name) for name in {"tokenizer", *archive.namelist()}}
    except (zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise AneLlamaError(
            "The model's stored tokenizer is damaged. Give one with `tokenizer`."
        ) from error
    return build_tokenizer(files, Path("the stored tokenizer"))


def _read(path: Path, companions: dict[str, Path]) -> Tokenizer:
    files = {name: read_bytes(file) for name, file in companions.items()}
    if MODEL_CONFIG in files:
        model = parse_json(files[MODEL_CONFIG], companions[MODEL_CONFIG])
        files[MODEL_CONFIG] = json.dumps({key: model.get(key) for key in _MODEL_KEYS}).encode()
    on_disk = [path, *companions.values()]
    merges = named(path.parent, _MERGES) if path.name.lower() == _VOCAB else None
    if merges:
        on_disk.append(merges)
    files["tokenizer"] = _join_merges(path, merges) if merges else read_bytes(path)
    tokenizer = build_tokenizer(files, path)
    tokenizer.files = tuple(on_disk)
    return tokenizer


def _join_merges(vocab: Path, merges: Path) -> bytes:
    tokens = read_json(vocab)
    data = read_bytes(merges)
    text = decode_text(data, merges)
    try:
        return json_from_merges(tokens, text)
    except Exception as error:  # the tokenizers library raises the base class
        refuse_failed_download(data, merges)
        raise _unreadable(vocab, error) from error


def build_tokenizer(files: dict[str, bytes], path: Path) -> Tokenizer:
    try:
        vocabulary, settings = _open_vocabulary(files, path)
        return Tokenizer(vocabulary, settings, files)
    except AneLlamaError:
        raise
    except Exception as error:  # the tokenizers library raises the base class
        refuse_failed_download(files["tokenizer"], path)
        raise _unreadable(path, error) from error


def _open_vocabulary(files: dict[str, bytes], path: Path) -> tuple[Vocabulary, TokenizerSettings]:
    data = files["tokenizer"]
    if _TIKTOKEN_START.match(data):
        settings = TokenizerSettings(files, path, byte_level=True)
        return TiktokenVocabulary(data, settings), settings
    if _SENTENCEPIECE_START.match(data) and not data.lstrip().startswith(b"{"):
        settings = TokenizerSettings(files, path, byte_level=False)
        return SentencePieceVocabulary(data, settings), settings
    if b"{" in data[:16]:
        spec = parse_json(data, path)
        settings = TokenizerSettings(files, path, is_byte_level(spec))
        return JsonVocabulary(spec, settings), settings
    raise ValueError("its format is unknown")


def _unreadable(path: Path, error: Exception) -> AneLlamaError:
    return AneLlamaError(
        f"Cannot read {path} as a tokenizer ({error}). It, or a file beside it, may be damaged or "
        "cut off. Give a whole tokenizer.json, or a SentencePiece or tiktoken tokenizer.model."
    )
