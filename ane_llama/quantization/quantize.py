"""From a checkpoint to the weights that are exported: the slow half of an export.

Each step makes a file of the weights folder, unless that is there already, and later steps read it
back. So a run that is taken up again computes on the very same numbers as one that never stopped.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.checkpoints import fingerprint, read_weights
from ane_llama.model.devices import CPU, moved
from ane_llama.model.matrix import Matrix, stack
from ane_llama.model.weights import Head, Weights
from ane_llama.progress import track
from ane_llama.pte.ngram_table import pack_ngram_table, with_scorer
from ane_llama.pte.signature import Quantization
from ane_llama.quantization import store
from ane_llama.quantization.budget import allot, matrix_shapes
from ane_llama.quantization.calibration import ROWS, Calibration, Stream
from ane_llama.quantization.folder import WORK, Content, Folder
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.headroom import Headroom
from ane_llama.quantization.layer_inputs import packed_table, table_bytes, table_format
from ane_llama.quantization.packing import pack_embedding, pack_head, pack_layer
from ane_llama.quantization.plan import Plan
from ane_llama.quantization.quality import measure_fp16_loss, measure_quality
from ane_llama.quantization.rotation import Rotation
from ane_llama.quantization.rounding import nearest
from ane_llama.quantization.samples import Samples, fixed, openings, sample
from ane_llama.quantization.scheme import Scheme
from ane_llama.quantization.sensitivity import LayerSensitivity, Sensitivity, measure_sensitivity
from ane_llama.quantization.store import EMBEDDING, HEAD, NGRAM_TABLE, TOKENIZER, layer_file
from ane_llama.quantization.trained import kept_head
from ane_llama.quantization.transforms import FloatWeights
from ane_llama.quantization.uncalibrated import (
    uncalibrated_embedding,
    uncalibrated_head,
    uncalibrated_layer,
)

log = logging.getLogger(__name__)

SAMPLES, _SENSITIVITY = "samples.safetensors", "sensitivity.safetensors"
_FP16_CHECK_TOKENS = 256


def quantize(plan: Plan, folder: Folder) -> store.Quantized:
    """Fill in what the folder lacks."""
    if not store.is_complete(folder):
        for name in folder.checksums:
            if not folder.has(name):
                log.warning("%s is missing or damaged, so it is made again.", folder.path / name)
        _Quantizer(plan, folder).run()
    return store.read_quantized(folder, plan.checkpoint.tokenizer)


def _calibrated_embedding(floats: FloatWeights, scheme: Scheme, sensitivity: Sensitivity) -> Matrix:
    """Each row's error is steered to the directions that the model minds least."""
    hessian = HessianFactor.damped(sensitivity.embedding_gradient.to(floats.device), 0)

    def rounded(block: Matrix) -> Matrix:
        if scheme.bits == 8:
            return nearest(block, scheme)
        return round_matrix(block, hessian, scheme, tries=1)

    return stack([moved(rounded(block), CPU) for block in floats.embedding_blocks()])


def _stream_file(index: int) -> str:
    return f"{WORK}stream-{index:03}.safetensors"


def _gradients_file(index: int) -> str:
    return f"{WORK}gradients-{index:03}.safetensors"


class _Quantizer:
    def __init__(self, plan: Plan, folder: Folder):
        self.plan, self.folder = plan, folder
        self.checkpoint, self.recipe = plan.checkpoint, plan.recipe
        self.config = plan.checkpoint.config

    def _write(self, name: str, content: Content) -> None:
        self.plan.check_unchanged()
        self.folder.write(name, content)

    def _make(self, name: str, make: Callable[[], Content]) -> None:
        if not self.folder.has(name):
            self._write(name, make())

    def run(self) -> None:
        plan = self.plan
        if plan.tokenizer and not self.folder.has(TOKENIZER):
            self._write(TOKENIZER, plan.tokenizer)
        self._make(SAMPLES, self._sample)
        samples = Samples(**self.folder.read(SAMPLES))
        self._make(NGRAM_TABLE, partial(self._ngram_table, samples))
        table, form = self.checkpoint.table, table_format(self.config, self.recipe)
        if table and form:
            self._make(
                store.LAYER_INPUTS, lambda: packed_table(table, form, self.config.vocab_size)
            )

        floats = FloatWeights(self.checkpoint)
        if self.recipe.dtype == "fp16":
            headroom = Headroom.of(samples.named_peaks(self.config))
            floats = replace(floats, headroom=headroom)
        text = torch.tensor(plan.text, dtype=torch.long).view(-1, plan.length)
        tokens = torch.cat([text, samples.tokens])[: plan.count]
        if plan.calibrated_tokens:
            rotation = moved(Rotation.random(self.config, self.recipe.seed), plan.device)
            self._calibrate(replace(floats, rotation=rotation, device=plan.device), tokens)
        else:
            self._round(floats, tokens)
        self._finish(floats, held_out=samples.tokens[plan.count :])

    def _sample(self) -> dict[str, Tensor]:
        """The user's text only adds to the peaks. Neither it nor the predictions on it stay."""
        plan, seed = self.plan, self.recipe.seed
        own = openings(self.config, self.checkpoint.tokenizer, plan.count + plan.held_out, seed)
        scripts = [*map(fixed, plan.text), *own]
        samples = sample(read_weights(self.checkpoint), scripts, plan.length, seed, plan.device)
        samples = samples.without_first(len(plan.text))
        return {field.name: getattr(samples, field.name) for field in fields(samples)}

    def _ngram_table(self, samples: Samples) -> bytes:
        embedding = self.checkpoint.read("embedding")
        return pack_ngram_table(
            samples.tokens, samples.top_ids, samples.top_logits, embedding, self.plan.table_rows
        )

    def _finish(self, floats: FloatWeights, held_out: Tensor) -> None:
        checkpoint = self.checkpoint
        weights = store.stored_weights(self.folder, self.config, floats.reference.residual_scale)
        quality = fp16_loss = None
        if self.recipe.linears or self.recipe.embedding:
            exact = read_weights(checkpoint)
            quality = measure_quality(exact, weights, held_out, checkpoint.tokenizer)
            del exact
        if floats.headroom:
            fp16_loss = measure_fp16_loss(weights, held_out.reshape(1, -1)[:, :_FP16_CHECK_TOKENS])
        result = {
            "quantization": asdict(self._describe(weights)),
            "residual_scale": weights.residual_scale,
            "quality": quality and asdict(quality),
            "fp16_loss": fp16_loss and asdict(fp16_loss),
            "fingerprint": fingerprint(checkpoint),
            "warning": checkpoint.fault,
        }
        self.plan.check_unchanged()
        self.folder.finish(result)

    def _describe(self, weights: Weights) -> Quantization:
        recipe, keeps_integers = self.recipe, self.plan.keeps_integers
        bits: dict[str, int | None] = {}
        if recipe.linears and recipe.mixes_bits:
            used = [matrix.bits for layer in weights.layers for matrix in layer.matrices.values()]
            used += [block.bits for block in weights.head.blocks]
            named = zip(matrix_shapes(self.config), used, strict=True)
            bits = {name: own for name, own in named if own != recipe.linears.bits}
        embedding = recipe.embedding.name if recipe.embedding else None
        if recipe.trades_embedding:
            embedding = f"{weights.embedding.bits},{weights.embedding.group_size or 0}"
        return Quantization(
            linears=recipe.linears.name if recipe.linears else None,
            group_size=recipe.linears.group_size if recipe.linears else None,
            embedding=embedding,
            rounding="kept" if keeps_integers else recipe.rounding,
            calibration_tokens=self.plan.calibrated_tokens,
            eight_bit=tuple(name for name in bits if bits[name] == 8),
            six_bit=tuple(name for name in bits if bits[name] == 6),
            four_bit=tuple(name for name in bits if bits[name] == 4),
            three_bit=tuple(name for name in bits if bits[name] == 3),
            zero_points=recipe.zero_points and not keeps_integers,
        )

    def _round(self, floats: FloatWeights, tokens: Tensor) -> None:
        """With no calibration: to nearest, or to the integers that the weights were trained for."""
        recipe, count, keep = self.recipe, self.config.n_layers, self.plan.keeps_integers

        def layer(index: int) -> Content:
            return pack_layer(uncalibrated_layer(floats, recipe, index, keep))

        def head() -> Head:
            if keep and recipe.linears:
                return kept_head(read_weights(self.checkpoint), recipe.linears, tokens)
            return uncalibrated_head(floats, recipe)

        self._make(EMBEDDING, lambda: pack_embedding(uncalibrated_embedding(floats, recipe, keep)))
        label = "Rounding" if recipe.linears and not keep else "Copying"
        for index in track(range(count), label, count):
            self._make(layer_file(index), partial(layer, index))
        self._make(HEAD, lambda: pack_head(head()))

    def _measure_sensitivity(self, floats: FloatWeights, tokens: Tensor) -> None:
        def keep(index: int, found: LayerSensitivity) -> None:
            self._write(_gradients_file(index), found.to_tensors())

        sensitivity = measure_sensitivity(floats, tokens, self.recipe.seed, keep)
        self._make(_SENSITIVITY, sensitivity.to_tensors)

    def _room(self) -> int | None:
        """The bytes that `max_size` leaves for the weights."""
        if self.recipe.max_size is None:
            return None
        tables = len(with_scorer((self.folder.path / NGRAM_TABLE).read_bytes()))
        tables += table_bytes(self.config, self.recipe)
        carried = self.recipe.graph_bytes + len(self.plan.tokenizer or b"") + tables
        return int(self.recipe.max_size * 1e6) - carried

    def _calibrate(self, floats: FloatWeights, tokens: Tensor) -> None:
        folder, n_layers = self.folder, self.config.n_layers
        if not folder.has(_SENSITIVITY):
            self._measure_sensitivity(floats, tokens)
        sensitivity = Sensitivity.from_tensors(folder.read(_SENSITIVITY))
        schemes = allot(self.config, self.recipe, sensitivity.costs, self._room())
        embedding = partial(_calibrated_embedding, floats, schemes["embedding"], sensitivity)
        self._make(EMBEDDING, lambda: pack_embedding(embedding()))

        names = [*map(layer_file, range(n_layers)), HEAD]
        missing = [index for index, name in enumerate(names) if not folder.has(name)]
        if not missing:
            return
        start, stream = self._latest_stream(floats, tokens, missing[0])
        calibration = Calibration(floats, sensitivity, schemes, stream)
        for index in track(range(start, len(names)), "Quantizing", len(names) - start):
            if index == n_layers:
                self._make(HEAD, lambda: pack_head(calibration.head()))
            elif not folder.has(names[index]):
                if not folder.has(_gradients_file(index)):
                    self._measure_sensitivity(floats, tokens)
                self._calibrate_layer(calibration, index)
            elif not all(map(folder.has, names[index:])):
                calibration.skip(index)

    def _latest_stream(
        self, floats: FloatWeights, tokens: Tensor, needed: int
    ) -> tuple[int, Stream]:
        """The last layer up to `needed` whose input stream is known, and that stream."""
        known = (index for index in range(needed, 0, -1) if self.folder.has(_stream_file(index)))
        start = next(known, 0)
        tensors = self.folder.read(_stream_file(start)) if start else {ROWS: floats.embed(tokens)}
        return start, Stream(tokens, self.checkpoint.table, moved(tensors, floats.device))

    def _calibrate_layer(self, calibration: Calibration, index: int) -> None:
        measured = LayerSensitivity.from_tensors(self.folder.read(_gradients_file(index)))
        self._write(layer_file(index), pack_layer(calibration.layer(index, measured)))
        if self.folder.kept:
            self._write(_stream_file(index + 1), calibration.stream.tensors())
        self.folder.remove(_gradients_file(index), _stream_file(index))
