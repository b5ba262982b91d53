"""What quantizing a checkpoint by a recipe will involve, settled before any weight is read."""

import json
import logging
import os
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ane_llama.checkpoints import Checkpoint
from ane_llama.errors import AneLlamaError
from ane_llama.pte.ngram_table import most_bytes, most_rows
from ane_llama.quantization.budget import weight_bytes
from ane_llama.quantization.folder import digest, file_digest
from ane_llama.quantization.recipe import Recipe
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.text import file_ids

log = logging.getLogger(__name__)

# Raise it when the same inputs would give other weights, so that no stored ones are reused.
METHOD_VERSION = 2
_HELD_OUT_TOKENS = 1024


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    recipe: Recipe
    length: int  # of each sample
    count: int  # of samples to calibrate on
    held_out: int
    text: list[list[int]]  # the first samples, where the user gives a text
    tokenizer: bytes | None
    stamps: list[tuple[int, ...]]
    keeps_integers: bool = False  # the weights turned out to be trained for 4 bits

    @staticmethod
    def of(checkpoint: Checkpoint, recipe: Recipe) -> "Plan":
        config, tokenizer = checkpoint.config, checkpoint.tokenizer
        recipe.check_groups(config)
        # Sampling is quick only with many sequences at once, so fewer tokens make shorter sequences.
        length = min(
            max(recipe.calibration_tokens // 64, 64),
            config.trained_length or 256,
            config.sliding_window or 256,
            256,
        )
        count, held_out = -(-recipe.calibration_tokens // length), -(-_HELD_OUT_TOKENS // length)
        text = (
            _read_text(recipe.calibration, tokenizer, count, length) if recipe.calibration else []
        )
        packed = tokenizer.pack() if tokenizer else None
        return Plan(checkpoint, recipe, length, count, held_out, text, packed, _stamps(checkpoint))

    @property
    def sampled_tokens(self) -> int:
        return (self.count + self.held_out) * self.length

    @property
    def calibrated_tokens(self) -> int:
        return 0 if self.keeps_integers else self.count * self.length

    @property
    def table_rows(self) -> int:
        return most_rows(
            weight_bytes(self.checkpoint.config, self.recipe, traded=self.recipe.trades_embedding)
        )

    def keeping_integers(self) -> "Plan":
        """Only a head that is not on the grid then needs samples, and few."""
        return replace(
            self, keeps_integers=True, count=self.held_out, text=self.text[: self.held_out]
        )

    def file_bytes(self, traded: bool = False) -> int:
        """Of a .pte without its graph, and with no matrix raised."""
        config = self.checkpoint.config
        carried = most_bytes(self.sampled_tokens, config.vocab_size, self.table_rows) + len(
            self.tokenizer or b""
        )
        return carried + weight_bytes(config, self.recipe, traded)

    def made_from(self, hashed: bool = True) -> dict[str, Any]:
        """All that decides the weights. A folder is reused only when this is equal."""
        checkpoint, recipe = self.checkpoint, asdict(self.recipe)
        del recipe["calibration"]  # its content counts, not its path
        identity = {
            "checkpoint": digest([checkpoint.reading, *map(file_digest, checkpoint.deciding_files)])
            if hashed
            else None,
            "config": checkpoint.config.to_json(),
            "tokenizer": digest(checkpoint.tokenizer.digests()) if checkpoint.tokenizer else None,
            "calibration": digest(self.text) if self.text else None,
            "recipe": recipe,
            "method": METHOD_VERSION,
        }
        return json.loads(json.dumps(identity))

    def check_unchanged(self) -> None:
        """Weights from a checkpoint that was saved over meanwhile must not be stored as the old one's."""
        if _stamps(self.checkpoint) != self.stamps:
            raise AneLlamaError(
                f"{self.checkpoint.description} changed during the export. Export it again."
            )


def _stamps(checkpoint: Checkpoint) -> list[tuple[int, ...]]:
    return [
        (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        for stat in map(os.stat, checkpoint.deciding_files)
    ]


def _read_text(path: Path, tokenizer: Tokenizer | None, count: int, length: int) -> list[list[int]]:
    if tokenizer is None:
        raise AneLlamaError(
            "`calibration` needs a tokenizer to read the text. Name one with `tokenizer`."
        )
    bos = tokenizer.with_bos([])
    step = length - len(bos)
    ids = list(islice(file_ids(path, tokenizer), count * step))
    if len(ids) < step:
        raise AneLlamaError(
            f"{path} has {len(ids)} tokens, and calibration needs {step}. Give a longer text."
        )
    if len(ids) < count * step:
        made_up = "%s has only %d tokens; the model's own samples make up the %d for calibration."
        log.warning(made_up, path, len(ids), count * length)
    return [bos + ids[i : i + step] for i in range(0, len(ids), step)]
