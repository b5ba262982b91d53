"""Which of a Hugging Face repository's files to download: those that will be read."""

from ane_llama.checkpoints.adapter_files import (
    ADAPTER_CONFIG,
    choose_weights,
    has_adapter,
    is_adapter_weights,
    not_whole,
)
from ane_llama.checkpoints.hub import Download
from ane_llama.checkpoints.weight_sets import PARAMS, among, choose_set, is_adapter_alone, whole_set
from ane_llama.errors import AneLlamaError
from ane_llama.tokenizers import TOKENIZER_FILES
from ane_llama.tokenizers.loading import TOKENIZER_JSON
from ane_llama.tokenizers.settings import COMPANIONS

_SETTINGS_FILES = ("generation_config.json", PARAMS, ADAPTER_CONFIG)


def fetch_weights(source: str, names: list[str], file: str | None, download: Download) -> None:
    if has_adapter([file] if file else names):
        fetch_adapter(source, names, file, download)
        if file or is_adapter_alone(names):
            return
    chosen = whole_set(file, names, download) if file else choose_set(source, names, download)
    # The weights come last, so a cache that holds them holds the rest too.
    for name in _small_files(names):
        download(name)
    for name in chosen:
        if name in names:
            download(name)


def fetch_adapter(source: str, names: list[str], file: str | None, download: Download) -> None:
    configs = among(names, [ADAPTER_CONFIG])
    if not configs:
        raise not_whole(source, ADAPTER_CONFIG)
    if not (file and is_adapter_weights(file)):
        file = choose_weights(source, names, download(configs[0]))
    for name in (*_small_files(names), file):
        download(name)


def fetch_tokenizer(source: str, names: list[str], file: str | None, download: Download) -> None:
    wanted = among(names, [file, *TOKENIZER_FILES]) if file else _tokenizer_files(names)
    if not wanted:
        raise AneLlamaError(
            f"{source} has no tokenizer.json or tokenizer.model. Give the tokenizer's file."
        )
    for name in wanted:
        download(name)


def _small_files(names: list[str]) -> list[str]:
    return [*among(names, _SETTINGS_FILES), *_tokenizer_files(names)]


def _tokenizer_files(names: list[str]) -> list[str]:
    """Beside a tokenizer.json, the vocabulary's other forms are not read."""
    has_json = among(names, [TOKENIZER_JSON])
    return among(names, (TOKENIZER_JSON, *COMPANIONS) if has_json else TOKENIZER_FILES)
