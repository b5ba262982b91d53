"""Find a tokenizer's files, and tell its format by their content."""

import io
import logging
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from ane_llama.errors import AneLlamaError
from ane_llama.files import download, local_path, parse_json, parse_text, read_bytes, refuse_placeholder
from ane_llama.tokenizers.formats import JsonVocabulary, SentencePieceVocabulary, TiktokenVocabulary, Vocabulary
from ane_llama.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAIN_FILES = ("tokenizer.json", "tokenizer.model")
_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"
TOKENIZER_FILES = (*_MAIN_FILES, *_CONFIGS, _TEMPLATE)


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Load a file, or the tokenizer in a folder or a Hugging Face model."""
    path = local_path(source) or download(str(source), TOKENIZER_FILES)
    tokenizer = find_tokenizer(path) if path.is_dir() else _read(path)
    if tokenizer is None:
        raise AneLlamaError(f"{source} has no tokenizer.json or tokenizer.model. Give the tokenizer's file.")
    return tokenizer


def find_tokenizer(folder: Path) -> Tokenizer | None:
    for pattern in (*_MAIN_FILES, "tok*.model"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return _read(found[0])
        if found:
            log.warning("%s holds several tokenizers (%s).", folder, ", ".join(f.name for f in found))
    return None


def unpack_tokenizer(data: bytes) -> Tokenizer:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name: archive.read(name) for name in {"tokenizer", *archive.namelist()}}
    except (zipfile.BadZipFile, zlib.error, KeyError) as error:
        raise AneLlamaError("The model's stored tokenizer is damaged. Give one with `tokenizer`.") from error
    return _build(files, Path("the stored tokenizer"))


def _read(path: Path) -> Tokenizer:
    companions = (path.with_name(name) for name in (*_CONFIGS, _TEMPLATE))
    files = {file.name: read_bytes(file) for file in companions if file.exists()}
    return _build(files | {"tokenizer": read_bytes(path)}, path)


def _build(files: dict[str, bytes], path: Path) -> Tokenizer:
    config: dict[str, Any] = {}
    for name in _CONFIGS:
        if name in files:
            config |= parse_json(files[name], path.with_name(name))
    if _TEMPLATE in files:
        config["chat_template"] = parse_text(files[_TEMPLATE], path.with_name(_TEMPLATE))
    try:
        return Tokenizer(_vocabulary(files["tokenizer"], config, path), config, files)
    except AneLlamaError:
        raise
    except Exception as error:  # the tokenizers library raises the base class
        raise AneLlamaError(
            f"Cannot read {path} as a tokenizer ({error}). It may be damaged or cut off. Give a whole "
            "tokenizer.json, or a SentencePiece or tiktoken tokenizer.model."
        ) from error


def _vocabulary(data: bytes, config: dict[str, Any], path: Path) -> Vocabulary:
    refuse_placeholder(data, path)
    if re.match(rb"[A-Za-z0-9+/]+=* \d+\s", data):
        return TiktokenVocabulary(data, config)
    if re.match(rb"\n.\n", data, re.DOTALL) and not data.lstrip().startswith(b"{"):
        return SentencePieceVocabulary(data, config)
    if b"{" in data[:16]:
        return JsonVocabulary(parse_json(data, path), config)
    raise ValueError("its format is unknown")
