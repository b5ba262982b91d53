"""Reading a weights folder."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ane_llama.checkpoints import Checkpoint, check_params, open_checkpoint, read_weights
from ane_llama.checkpoints.named_tokenizer import choose_tokenizer
from ane_llama.checkpoints.probing import resolved
from ane_llama.errors import AneLlamaError
from ane_llama.files import read_bytes
from ane_llama.model.matrix import Matrix
from ane_llama.model.spec import ModelConfig
from ane_llama.model.table import PackedTable
from ane_llama.model.weights import Layer, LayersOnDisk, Weights
from ane_llama.pte.signature import Quality, Quantization
from ane_llama.quantization.folder import LOCK, MANIFEST, Folder, is_weights_folder
from ane_llama.quantization.layer_inputs import table_format
from ane_llama.quantization.packing import unpack_embedding, unpack_head, unpack_layer
from ane_llama.quantization.recipe import Recipe
from ane_llama.records import record
from ane_llama.tokenizers import Tokenizer, unpack_tokenizer

TOKENIZER, NGRAM_TABLE = "tokenizer.zip", "ngram_table.npz"
EMBEDDING, HEAD = "embedding.safetensors", "head.safetensors"
LAYER_INPUTS = "layer_inputs.bin"
_FIRST_WITH_PRIVATE_TEXT = 3  # before this format, the table also held the user's calibration text


def layer_file(index: int) -> str:
    return f"layer-{index:03}.safetensors"


@dataclass(frozen=True)
class Quantized:
    """The weights, and all else that a .pte takes from the checkpoint. Its layers stay on disk."""

    folder: Folder
    weights: Weights
    recipe: Recipe
    quantization: Quantization
    quality: Quality | None
    fp16_loss: Quality | None
    fingerprint: tuple[float, ...]
    fault: str | None  # that was found in the checkpoint's settings
    tokenizer: Tokenizer | None
    ngram_table: bytes | None

    @property
    def config(self) -> ModelConfig:
        return self.weights.config

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.folder.path / name for name in (MANIFEST, *self.folder.checksums))

    def required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise AneLlamaError(
                f"{self.folder.path} carries no tokenizer. Name one with `tokenizer`."
            )
        return self.tokenizer


def _config(folder: Folder) -> ModelConfig:
    return ModelConfig.from_json(folder.manifest["made_from"]["config"])


def _recipe(folder: Folder) -> Recipe:
    return Recipe.from_json(folder.manifest["made_from"]["recipe"])


def stored_embedding(folder: Folder) -> Matrix:
    return unpack_embedding(folder.read(EMBEDDING))


def stored_table(folder: Folder, config: ModelConfig) -> PackedTable | None:
    form = table_format(config, _recipe(folder))
    return PackedTable(folder.path / LAYER_INPUTS, form, config.vocab_size) if form else None


def stored_layer(folder: Folder, config: ModelConfig, index: int) -> Layer:
    return unpack_layer(folder.read(layer_file(index)), config, index)


def stored_weights(folder: Folder, config: ModelConfig, residual_scale: float) -> Weights:
    layers = LayersOnDisk(config.n_layers, partial(stored_layer, folder, config))
    head = unpack_head(folder.read(HEAD), config)
    table = stored_table(folder, config)
    return Weights(config, stored_embedding(folder), layers, head, residual_scale, table)


def missing_files(folder: Folder) -> list[str]:
    """Of those that lowering needs, the ones not yet made or since damaged."""
    config = _config(folder)
    names = [TOKENIZER] if folder.manifest["made_from"]["tokenizer"] else []
    names += [NGRAM_TABLE, EMBEDDING, *map(layer_file, range(config.n_layers)), HEAD]
    if config.table_shape:
        names.append(LAYER_INPUTS)
    return [name for name in names if not folder.has(name)]


def is_complete(folder: Folder) -> bool:
    return bool(folder.manifest.get("result")) and not missing_files(folder)


def _ngram_table(folder: Folder) -> bytes | None:
    is_old = folder.manifest["format_version"] < _FIRST_WITH_PRIVATE_TEXT
    if is_old and folder.manifest["made_from"]["calibration"]:
        return None
    return read_bytes(folder.path / NGRAM_TABLE)


def read_quantized(folder: Folder, tokenizer: Tokenizer | None) -> Quantized:
    result = folder.manifest["result"]
    return Quantized(
        folder=folder,
        weights=stored_weights(folder, _config(folder), result["residual_scale"]),
        recipe=_recipe(folder),
        quantization=record(Quantization, result["quantization"]),
        quality=Quality.from_json(result["quality"]),
        fp16_loss=Quality.from_json(result["fp16_loss"]),
        fingerprint=tuple(result["fingerprint"]),
        fault=result["warning"],
        tokenizer=tokenizer,
        ngram_table=_ngram_table(folder),
    )


def _open_finished(path: Path) -> Folder:
    folder = Folder(path)
    if (path / LOCK).exists():
        # A folder that we cannot write is not in our cache, so nothing will drop it.
        with suppress(OSError):
            folder.lock(alone=False)
            os.utime(path / LOCK)
    again = "Run the export that made it again, which will go on from what is there."
    with ExitStack() as on_failure:
        on_failure.callback(folder.close)  # that export will need the lock
        folder.load()
        if not folder.manifest["result"]:
            raise AneLlamaError(f"the weights folder {path} is not finished. {again}")
        missing = missing_files(folder)
        if missing:
            raise AneLlamaError(f"{path / missing[0]} is missing or damaged. {again}")
        on_failure.pop_all()
    return folder


def open_source(
    source: str | Path,
    params: str | Path | None = None,
    *,
    tokenizer: str | Path | None = None,
    rope_scale_factor: float | None = None,
    adapter: str | Path | None = None,
    resolve: bool = True,
) -> Checkpoint | Quantized:
    """What `checkpoint` names: a float checkpoint, or a finished weights folder.

    To resolve what a checkpoint's settings leave open, its weights may have to be read.
    """
    path = Path(source)
    if not is_weights_folder(path):
        checkpoint = open_checkpoint(
            source,
            params,
            tokenizer=tokenizer,
            rope_scale_factor=rope_scale_factor,
            adapter=adapter,
        )
        return resolved(checkpoint) if resolve else checkpoint
    if adapter is not None:
        raise AneLlamaError(
            "`adapter` is merged before quantizing, and this is a weights folder. "
            "Give the float base."
        )
    if rope_scale_factor is not None:
        raise AneLlamaError(
            "`rope_scale_factor` has no effect on a weights folder, whose RoPE is fixed. "
            "Leave it out."
        )
    folder = _open_finished(path)
    stored = unpack_tokenizer(read_bytes(path / TOKENIZER)) if folder.has(TOKENIZER) else None
    quantized = read_quantized(folder, None)
    if params:
        check_params(params, quantized.config)
    used = choose_tokenizer(tokenizer, stored, path, quantized.config.vocab_size)
    return replace(quantized, tokenizer=used)


def weights_of(source: Checkpoint | Quantized) -> Weights:
    return source.weights if isinstance(source, Quantized) else read_weights(source)
