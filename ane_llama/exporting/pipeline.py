"""The export from end to end."""

import logging
import time
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint, fingerprint, open_checkpoint
from ane_llama.config import Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.exporting import size
from ane_llama.exporting.lowering import write_pte
from ane_llama.exporting.options import CALIBRATION_TOKENS, ExportOptions
from ane_llama.files import check_writable
from ane_llama.model.scoring import wrong_qk_order
from ane_llama.model.weights import Weights
from ane_llama.pte.container import Contents
from ane_llama.pte.limits import check_model_fits
from ane_llama.pte.ngram_table import most_bytes, pack_ngram_table
from ane_llama.pte.signature import Quantization, Signature
from ane_llama.quantization import recipe
from ane_llama.quantization.budget import Budget, matrix_shapes
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.quality import POOR_KL, advice, measure_quality
from ane_llama.quantization.samples import Samples, fixed, openings, sample
from ane_llama.quantization.sensitivity import measure_sensitivity
from ane_llama.quantization.transforms import FloatWeights, Headroom, Rotation
from ane_llama.runtime.tokenizer_choice import checkpoint_tokenizer, tokenizer_beside
from ane_llama.tokenizers.text import PASSAGE, file_ids

log = logging.getLogger(__name__)

_HELD_OUT_TOKENS = 1024


@dataclass(frozen=True)
class Exported:
    path: Path
    bytes: int
    seconds: float
    signature: Signature


def export(checkpoint: str | Path, output_name: str | Path = "model.pte", **options: Any) -> Exported:
    """Write a .pte from a file, a folder or a Hugging Face id. The options are named as the flags are."""
    start, path, settled = (time.monotonic(), Path(output_name).expanduser(), ExportOptions(**options).settled())
    path = path if path.suffix == ".pte" or path.is_dir() else path.with_name(path.name + ".pte")
    check_writable(path)
    opened = open_checkpoint(checkpoint, settled.params, rope_scale_factor=settled.rope_scale_factor)
    signature = _Export(opened, settled).write(path)
    if signature.quality and signature.quality.kl > POOR_KL:
        log.warning("this export is far from the float model. %s", advice(signature.quantization))
    return Exported(path, path.stat().st_size, time.monotonic() - start, signature)


class _Export:
    """Construction makes every check that needs no weights."""

    def __init__(self, checkpoint: Checkpoint, options: ExportOptions):
        assert options.cache_size
        config = checkpoint.config
        check_model_fits(config, options.seq_length, options.cache_size)
        options.check_groups(config)
        self.checkpoint, self.config, self.options = checkpoint, config, options
        self.tokenizer = (
            checkpoint_tokenizer(checkpoint, options.tokenizer) if options.tokenizer else tokenizer_beside(checkpoint)
        )
        self.packed_tokenizer = self.tokenizer.pack() if self.tokenizer else None
        self.dtype = torch.float16 if options.dtype == "fp16" else torch.float32

        linears = options.coreml_quantize
        self.grid = Grid(8 if linears == "c8w" else 4, options.group_size) if linears else None
        self.table = Grid(*options.embedding_format()) if options.embedding_quantize else None

        wanted = (options.calibration_tokens or CALIBRATION_TOKENS) if options.rounding == "calibrated" else 0
        # Sampling is quick only with many sequences at once, so fewer tokens make shorter sequences.
        limit = min(config.trained_length or 256, config.sliding_window or 256, 256)
        self.length = min(max(wanted // 64, 64), limit)
        self.count, self.held_out = -(-wanted // self.length), -(-_HELD_OUT_TOKENS // self.length)
        self.text = self._read_text(Path(options.calibration)) if options.calibration else []

        self.budget = Budget(0)
        if options.max_size and self.grid and self.table:
            drafter = most_bytes((self.count + self.held_out) * self.length, config.vocab_size)
            carried = drafter + len(self.packed_tokenizer or b"")
            self.budget = size.budget(config, options, self.grid, self.table, carried)

    def _read_text(self, path: Path) -> list[list[int]]:
        if self.tokenizer is None:
            raise AneLlamaError("--calibration needs a tokenizer to read the text. Name one with -t.")
        bos = self.tokenizer.with_bos([])
        step = self.length - len(bos)
        ids = list(islice(file_ids(path, self.tokenizer), self.count * step))
        if len(ids) < step:
            raise AneLlamaError(f"{path} has {len(ids)} tokens, and calibration needs {step}. Give a longer text.")
        if len(ids) < self.count * step:
            log.warning(
                "%s has only %d tokens; the model's own samples make up the %d for calibration.",
                *(path, len(ids), self.count * self.length),
            )
        return [bos + ids[i : i + step] for i in range(0, len(ids), step)]

    def _sample(self) -> Samples:
        """The calibration sequences, and after them the held-out ones."""
        own = self.count + self.held_out - len(self.text)
        scripts = [*map(fixed, self.text), *openings(self.config, self.tokenizer, own, self.options.seed)]
        return sample(self.checkpoint, scripts, self.length, self.options.seed)

    def _weights(self, source: FloatWeights, tokens: Tensor) -> tuple[Weights, list[str]]:
        if self.count:
            source = replace(source, rotation=Rotation.random(self.config, self.options.seed))
        embedding = recipe.embedding_table(source, self.table, self.dtype)
        if self.grid is None:
            return recipe.unquantized(source, embedding, self.dtype), []
        if not self.count:
            return recipe.nearest(source, embedding, self.grid), []
        # An odd stride meets both the plain samples and the dialogues, which alternate.
        sensitivity = measure_sensitivity(source, tokens[:: 7 if self.count > 14 else 1], self.options.seed)
        shapes = matrix_shapes(self.config)
        raised = self.budget.choose(shapes, sensitivity.costs)
        grids = dict.fromkeys(shapes, self.grid) | dict.fromkeys(raised, Grid(8))
        return recipe.calibrated(source, embedding, grids, tokens, sensitivity), raised

    def write(self, path: Path) -> Signature:
        checkpoint, options, tokenizer = self.checkpoint, self.options, self.tokenizer
        assert options.cache_size and options.dtype
        log.info("Exporting %s", checkpoint.description)
        if options.cache_size > (trained := self.config.trained_length or options.cache_size):
            log.info("The model was trained on %d tokens, so a larger cache may give nonsense once it fills.", trained)
        if tokenizer is None:
            log.info("The .pte will carry no tokenizer, so `run` will need -t.")
        elif problem := wrong_qk_order(checkpoint, tokenizer.encode_prompt(PASSAGE)):
            log.warning("%s", problem)

        samples = self._sample()
        drafter = pack_ngram_table(samples.tokens, samples.top_ids, samples.top_logits, checkpoint.read("embedding"))
        source = FloatWeights(checkpoint, Headroom(samples.peaks) if options.dtype == "fp16" else None)
        weights, raised = self._weights(source, samples.tokens[: self.count])
        quantized = self.grid or self.table
        signature = Signature(
            config=self.config,
            seq_length=options.seq_length,
            cache_size=options.cache_size,
            max_seq_length=options.max_seq_length,
            dtype=options.dtype,
            backend=options.backend,
            logit_parts=(),
            stop_ids=tuple(sorted({*self.config.stop_ids, *(tokenizer.stop_ids if tokenizer else ())})),
            compute_units=options.compute_units,
            quantization=Quantization(
                linears=options.coreml_quantize,
                group_size=options.group_size,
                embedding=options.embedding_quantize,
                rounding=options.rounding,
                calibration_tokens=self.count * self.length,
                eight_bit=tuple(raised),
            ),
            residual_scale=weights.residual_scale,
            quality=measure_quality(checkpoint, weights, samples.tokens[self.count :]) if quantized else None,
            fingerprint=fingerprint(checkpoint),
        )
        splitting = Splitting(options.target_split_size, options.max_splits)
        return write_pte(path, weights, Contents(signature, self.packed_tokenizer, drafter), splitting)
