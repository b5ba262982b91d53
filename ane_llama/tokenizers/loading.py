"""Find a tokenizer's files, and tell its format by their content."""

import io
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from ane_llama.errors import AneLlamaError
from ane_llama.files import (
    matching,
    named,
    parse_json,
    parse_text,
    read_bytes,
    read_json,
    refuse_placeholder,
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
    TEMPLATE,
    TokenizerSettings,
)
from ane_llama.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAIN_FILES = ("tokenizer.json", "tokenizer.model")
_VOCAB, _MERGES = "vocab.json", "merges.txt"
TOKENIZER_FILES = (*_MAIN_FILES, "tok*.model", _VOCAB, _MERGES, *COMPANIONS)


def load_tokenizer(path: str | Path) -> Tokenizer:
    """Load a file, or the tokenizer in a folder."""
    path = Path(path)
    tokenizer = find_tokenizer(path) if path.is_dir() else _read(path)
    if tokenizer is None:
        raise AneLlamaError(
            f"{path} has no tokenizer.json or tokenizer.model. Give the tokenizer's file."
        )
    return tokenizer


def find_tokenizer(folder: Path, changes: Path | None = None) -> Tokenizer | None:
    """`changes` is an adapter's folder. It may hold a whole tokenizer, or only other settings or another template."""
    if changes and (own := _main_file(changes)):
        return _read(own, {MODEL_CONFIG: config} if (config := named(folder, MODEL_CONFIG)) else {})
    newer: dict[str, Path | None] = {
        name: file for name in COMPANIONS if changes and (file := named(changes, name))
    }
    if (settings := newer.get(CONFIG)) and "chat_template" in read_json(settings):
        newer.setdefault(TEMPLATE, None)
    return _read(main, newer) if (main := _main_file(folder)) else None


def _main_file(folder: Path) -> Path | None:
    for pattern in (*_MAIN_FILES, "tok*.model", _VOCAB if named(folder, _MERGES) else ""):
        found = matching(folder, pattern)
        if len(found) == 1:
            return found[0]
        if found:
            log.warning(
                "%s holds several tokenizers (%s).", folder, ", ".join(f.name for f in found)
            )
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


def _read(path: Path, instead: Mapping[str, Path | None] | None = None) -> Tokenizer:
    """`instead` names other companions than those beside it, or none."""
    beside = {name: named(path.parent, name) for name in (*COMPANIONS, _MERGES)}
    paths = {name: file for name, file in (beside | dict(instead or {})).items() if file}
    if path.name.lower() != _VOCAB:
        paths.pop(_MERGES, None)
    files = {name: read_bytes(file) for name, file in (paths | {"tokenizer": path}).items()}
    if MODEL_CONFIG in files:  # only these keys bear on the tokenizer
        model = parse_json(files[MODEL_CONFIG], paths[MODEL_CONFIG])
        files[MODEL_CONFIG] = json.dumps(
            {key: model.get(key) for key in ("model_type", "tokenizer_class")}
        ).encode()
    tokenizer = build_tokenizer(files, path)
    tokenizer.files = (path, *paths.values())
    return tokenizer


def build_tokenizer(files: dict[str, bytes], path: Path) -> Tokenizer:
    refuse_placeholder(data := files["tokenizer"], path)
    vocabulary: Vocabulary
    try:
        if _MERGES in files:
            merges = parse_text(files.pop(_MERGES), path.with_name(_MERGES))
            data = files["tokenizer"] = json_from_merges(parse_json(data, path), merges)
        if re.match(rb"[A-Za-z0-9+/]+=* \d+\s", data):
            vocabulary = TiktokenVocabulary(
                data, settings := TokenizerSettings(files, path, byte_level=True)
            )
        elif re.match(rb"\n.\n", data, re.DOTALL) and not data.lstrip().startswith(b"{"):
            vocabulary = SentencePieceVocabulary(
                data, settings := TokenizerSettings(files, path, byte_level=False)
            )
        elif b"{" in data[:16]:
            spec = parse_json(data, path)
            vocabulary = JsonVocabulary(
                spec, settings := TokenizerSettings(files, path, is_byte_level(spec))
            )
        else:
            raise ValueError("its format is unknown")
        return Tokenizer(vocabulary, settings, files)
    except AneLlamaError:
        raise
    except Exception as error:  # the tokenizers library raises the base class
        raise AneLlamaError(
            f"Cannot read {path} as a tokenizer ({error}). It, or a file beside it, may be damaged or cut off. Give a "
            "whole tokenizer.json, or a SentencePiece or tiktoken tokenizer.model."
        ) from error
