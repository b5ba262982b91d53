"""What quantizing a checkpoint by a recipe will involve, resolved before any weight is read."""

import json
import logging
import math
import os
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ane_llama.checkpoints import Checkpoint
from ane_llama.errors import AneLlamaError
from ane_llama.pte.ngram_table import most_bytes, most_rows
from ane_llama.quantization.budget import check_groups, weight_bytes
from ane_llama.quantization.folder import digest, file_digest
from ane_llama.quantization.layer_inputs import table_bytes
from ane_llama.quantization.recipe import Recipe
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.text import file_ids

log = logging.getLogger(__name__)

# Raise it when the same inputs would give other weights, so that no stored ones are reused.
METHOD_VERSION = 5
_HELD_OUT_TOKENS = 1024
# Sampling is quick only with many sequences at once, so fewer tokens make shorter sequences.
_SEQUENCES, _SHORTEST, _LONGEST = 64, 64, 256


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    recipe: Recipe
    device: torch.device
    length: int  # of each sample
    count: int  # of samples to calibrate on
    held_out: int
    text: list[list[int]]  # the user's, in place of the first samples
    tokenizer: bytes | None
    stamps: list[tuple[int, ...]]
    keeps_integers: bool = False  # the weights turned out to be trained for 4 bits

    @staticmethod
    def of(checkpoint: Checkpoint, recipe: Recipe, device: torch.device) -> "Plan":
        config, tokenizer = checkpoint.config, checkpoint.tokenizer
        check_groups(config, recipe)
        length = max(recipe.calibration_tokens // _SEQUENCES, _SHORTEST)
        length = min(length, _LONGEST, config.reach or _LONGEST)
        count = math.ceil(recipe.calibration_tokens / length)
        text = []
        if recipe.calibration:
            text = _read_text(recipe.calibration, tokenizer, count, length)
        return Plan(
            checkpoint,
            recipe,
            device,
            length,
            count,
            held_out=math.ceil(_HELD_OUT_TOKENS / length),
            text=text,
            tokenizer=tokenizer.pack() if tokenizer else None,
            stamps=_stamps(checkpoint),
        )

    @property
    def sampled_tokens(self) -> int:
        return (self.count + self.held_out) * self.length

    @property
    def calibrated_tokens(self) -> int:
        return 0 if self.keeps_integers else self.count * self.length

    @property
    def table_rows(self) -> int:
        traded = self.recipe.trades_embedding
        return most_rows(weight_bytes(self.checkpoint.config, self.recipe, traded))

    @property
    def has_room_for_4_bits(self) -> bool:
        recipe = self.recipe
        if recipe.linears is None or recipe.linears.bits < 4:
            return False
        unmixed = replace(self, recipe=replace(recipe, max_size=None))
        size = unmixed.file_bytes(recipe.trades_embedding) + recipe.graph_bytes
        return not recipe.linears.tabled or size <= (recipe.max_size or math.inf) * 1e6

    def keeping_integers(self) -> "Plan":
        """Only a head that was not trained for 4 bits then needs samples, and few."""
        text = self.text[: self.held_out]
        return replace(self, keeps_integers=True, count=self.held_out, text=text)

    def file_bytes(self, traded: bool = False) -> int:
        """Of a .pte without its graph, and with no matrix raised."""
        config = self.checkpoint.config
        table = most_bytes(self.sampled_tokens, config.vocab_size, self.table_rows)
        weights = weight_bytes(config, self.recipe, traded) + table_bytes(config, self.recipe)
        return table + len(self.tokenizer or b"") + weights

    def made_from(self, hashed: bool = True) -> dict[str, Any]:
        """All that decides the weights. A folder is reused only when this is equal."""
        checkpoint, content = self.checkpoint, None
        if hashed:
            content = digest([checkpoint.reading, *map(file_digest, checkpoint.deciding_files)])
        identity = {
            "checkpoint": content,
            "config": checkpoint.config.to_json(),
            "tokenizer": digest(checkpoint.tokenizer.digests()) if checkpoint.tokenizer else None,
            "calibration": digest(self.text) if self.text else None,
            "recipe": self.recipe.to_json(),
            "device": self.device.type,
            "method": METHOD_VERSION,
        }
        return json.loads(json.dumps(identity))

    def check_unchanged(self) -> None:
        """Weights from a checkpoint that was saved over must not be stored as the old one's."""
        if _stamps(self.checkpoint) != self.stamps:
            raise AneLlamaError(
                f"{self.checkpoint.description} changed during the export. Export it again."
            )


def _stamps(checkpoint: Checkpoint) -> list[tuple[int, ...]]:
    stats = map(os.stat, checkpoint.deciding_files)
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def _read_text(path: Path, tokenizer: Tokenizer | None, count: int, length: int) -> list[list[int]]:
    """Up to `count` whole sequences. The last may overlap the one before it."""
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
        log.warning(
            "%s has only %d tokens; the model's own samples make up the %d for calibration.",
            path,
            len(ids),
            count * length,
        )
    starts = (min(start, len(ids) - step) for start in range(0, len(ids), step))
    return [bos + ids[start : start + step] for start in starts]
