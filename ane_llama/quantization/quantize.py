"""From a checkpoint to the weights that are exported. This is the slow half of an export, and it needs no shapes.

Each step makes a file of the weights folder, unless that is there already, and later steps read it back. So a run
that is taken up again computes on the very same numbers as one that never stopped.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

from ane_llama.checkpoints import LINEARS, fingerprint
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU, moved
from ane_llama.model.reference import embed
from ane_llama.model.scoring import wrong_qk_order
from ane_llama.model.weights import (
    DTYPES,
    Head,
    Layer,
    Matrix,
    Weights,
    read_head,
    read_weights,
    stack,
)
from ane_llama.progress import track
from ane_llama.pte.ngram_table import pack_ngram_table
from ane_llama.pte.signature import Quantization
from ane_llama.quantization.budget import allot, matrix_shapes
from ane_llama.quantization.calibration import Calibration
from ane_llama.quantization.folder import WORK, Folder
from ane_llama.quantization.gptq import HessianFactor, round_matrix
from ane_llama.quantization.grid import Grid
from ane_llama.quantization.plan import Plan
from ane_llama.quantization.quality import measure_fp16_loss, measure_quality
from ane_llama.quantization.recipe import Recipe
from ane_llama.quantization.samples import Samples, fixed, openings, sample
from ane_llama.quantization.sensitivity import Sensitivity, measure_sensitivity
from ane_llama.quantization.store import (
    EMBEDDING,
    HEAD,
    NGRAM_TABLE,
    TOKENIZER,
    Quantized,
    is_complete,
    layer_file,
    pack,
    pack_head,
    pack_layer,
    read_quantized,
    stored_embedding,
    stored_layer,
    stored_weights,
)
from ane_llama.quantization.trained_grid import kept, kept_head, on_grid
from ane_llama.quantization.transforms import FloatWeights, Headroom, Rotation
from ane_llama.tokenizers.text import PASSAGE

log = logging.getLogger(__name__)

SAMPLES, _SENSITIVITY = "samples.safetensors", "sensitivity.safetensors"


def quantize(plan: Plan, folder: Folder, device: torch.device = CPU) -> Quantized:
    """Fill in what the folder lacks."""
    if not is_complete(folder):
        for name in folder.checksums:
            if not folder.has(name):
                log.warning("%s is missing or damaged, so it is made again.", folder.path / name)
        _Quantizer(plan, folder, device).run()
    return read_quantized(folder, plan.checkpoint.tokenizer)


def _narrow(name: str, dtype: str, matrix: Matrix) -> Matrix:
    values = matrix.values.to(DTYPES[dtype])
    if not torch.stack(values.aminmax()).isfinite().all():
        raise AneLlamaError(
            f"{name} outgrows fp16 once its norm's weight is folded in. Use `dtype=fp32`."
        )
    return replace(matrix, values=values)


def uncalibrated_layer(floats: FloatWeights, recipe: Recipe, index: int) -> Layer:
    if recipe.linears is None:
        return (
            floats.layer(index)
            .folded()
            .map(lambda name, m: _narrow(f"a layer's {name}", recipe.dtype, m))
        )
    # The norms' gains stay ops of their own: folded in, they would crowd out the small weights.
    return floats.layer(index).map(lambda _, matrix: Grid.of_linears(recipe).nearest(matrix))


def uncalibrated_head(floats: FloatWeights, recipe: Recipe) -> Head:
    if recipe.linears is None:
        return Head(
            tuple(_narrow("the head", recipe.dtype, block) for block in floats.head_blocks()), None
        )
    head = read_head(floats.checkpoint)
    return Head(tuple(map(Grid.of_linears(recipe).nearest, head.blocks)), head.gain)


def embedding_table(floats: FloatWeights, recipe: Recipe, keep: bool = False) -> Matrix:
    grid = Grid.of_embedding(recipe) if recipe.embedding else None
    blocks = floats.embedding_blocks()
    if grid is None:
        return stack([_narrow("the embedding", recipe.dtype, block) for block in blocks])
    grid = replace(grid, zero_points=False) if keep else grid
    return stack(
        [(on_grid(block, grid) if keep else None) or grid.nearest(block) for block in blocks]
    )


def _calibrated_embedding(floats: FloatWeights, grid: Grid, sensitivity: Sensitivity) -> Matrix:
    """Each row's error is steered to the directions that the model minds least."""
    hessian = HessianFactor.damped(sensitivity.embedding_gradient.to(floats.device), 0)
    rounded = (
        grid.nearest
        if grid.bits == 8
        else partial(round_matrix, inputs=hessian, grid=grid, tries=1)
    )
    return stack([moved(rounded(block), CPU) for block in floats.embedding_blocks()])


def _streams_file(index: int) -> str:
    return f"{WORK}streams-{index:03}.safetensors"


def _moments_file(index: int) -> str:
    return f"{WORK}gradients-{index:03}.safetensors"


class _Quantizer:
    def __init__(self, plan: Plan, folder: Folder, device: torch.device):
        self.plan, self.folder, self.device = plan, folder, device
        self.checkpoint, self.recipe, self.config = (
            plan.checkpoint,
            plan.recipe,
            plan.checkpoint.config,
        )

    def _write(self, name: str, content: bytes | Mapping[str, Tensor]) -> None:
        self.plan.check_unchanged()
        self.folder.write(name, content)

    def _make(self, name: str, make: Callable[[], bytes | Mapping[str, Tensor]]) -> None:
        if not self.folder.has(name):
            self._write(name, make())

    def run(self) -> None:
        plan, checkpoint, recipe, tokenizer = (
            self.plan,
            self.checkpoint,
            self.recipe,
            self.checkpoint.tokenizer,
        )
        warning = (
            wrong_qk_order(checkpoint, tokenizer.encode_prompt(PASSAGE)) if tokenizer else None
        )
        if warning:
            log.warning("%s", warning)  # before the wait, and not only after it
        if plan.tokenizer and not self.folder.has(TOKENIZER):
            self._write(TOKENIZER, plan.tokenizer)
        self._make(SAMPLES, self._sample)
        samples = Samples(**self.folder.read(SAMPLES))
        guesses = (samples.tokens, samples.top_ids, samples.top_logits)
        self._make(
            NGRAM_TABLE,
            lambda: pack_ngram_table(*guesses, checkpoint.read("embedding"), plan.table_rows),
        )

        headroom = Headroom(samples.named_peaks()) if recipe.dtype == "fp16" else None
        floats = FloatWeights(checkpoint, headroom)
        if plan.calibrated_tokens:
            rotation = moved(Rotation.random(self.config, recipe.seed), self.device)
            floats = replace(floats, rotation=rotation, device=self.device)
            self._calibrate(floats, samples.tokens[: plan.count])
        else:
            self._round(floats, samples.tokens[: plan.count])

        weights = stored_weights(self.folder, self.config, floats.reference.residual_scale)
        held_out, quantized = samples.tokens[plan.count :], recipe.linears or recipe.embedding
        quality = (
            measure_quality(read_weights(checkpoint), weights, held_out, tokenizer)
            if quantized
            else None
        )
        fp16_loss = (
            measure_fp16_loss(weights, held_out.reshape(1, -1)[:, :256]) if headroom else None
        )
        result = {
            "quantization": asdict(self._describe(weights)),
            "residual_scale": weights.residual_scale,
            "quality": quality and asdict(quality),
            "fp16_loss": fp16_loss and asdict(fp16_loss),
            "fingerprint": fingerprint(checkpoint),
            "warning": warning,
        }
        plan.check_unchanged()
        self.folder.finish(result)

    def _sample(self) -> dict[str, Tensor]:
        plan, seed = self.plan, self.recipe.seed
        free = openings(
            self.config,
            self.checkpoint.tokenizer,
            plan.count + plan.held_out - len(plan.text),
            seed,
        )
        return vars(
            sample(
                read_weights(self.checkpoint),
                [*map(fixed, plan.text), *free],
                plan.length,
                seed,
                self.device,
            )
        )

    def _describe(self, weights: Weights) -> Quantization:
        recipe, embedding = self.recipe, self.recipe.embedding
        bits = (
            [getattr(layer, name).bits for layer in weights.layers for name in LINEARS]
            if recipe.is_four_bit
            else []
        )
        used = list(
            zip(
                matrix_shapes(self.config),
                bits + [block.bits for block in weights.head.blocks],
                strict=False,
            )
        )
        eight_bit, six_bit = (
            tuple(name for name, has in used if bits and has == count) for count in (8, 6)
        )
        return Quantization(
            recipe.linears,
            recipe.group_size,
            f"{weights.embedding.bits},0" if recipe.trades_embedding else embedding,
            "kept" if self.plan.keeps_integers else recipe.rounding,
            self.plan.calibrated_tokens,
            eight_bit,
            six_bit,
            recipe.zero_points and not self.plan.keeps_integers,
        )

    def _round(self, floats: FloatWeights, tokens: Tensor) -> None:
        """With no calibration: to nearest, or to the integers that the weights were trained for."""
        recipe, count, keep = self.recipe, self.config.n_layers, self.plan.keeps_integers
        grid = Grid.of_linears(recipe)

        def layer(index: int) -> dict[str, Tensor]:
            if keep:
                return pack_layer(floats.layer(index).map(lambda _, matrix: kept(matrix, grid)))
            return pack_layer(uncalibrated_layer(floats, recipe, index))

        self._make(EMBEDDING, lambda: pack({"table": embedding_table(floats, recipe, keep)}))
        for index in track(
            range(count),
            "Copying" if keep else "Rounding" if recipe.linears else "Preparing",
            count,
        ):
            self._make(layer_file(index), partial(layer, index))
        if keep:
            self._make(
                HEAD, lambda: pack_head(kept_head(read_weights(self.checkpoint), grid, tokens))
            )
        else:
            self._make(HEAD, lambda: pack_head(uncalibrated_head(floats, recipe)))

    def _weigh(self, floats: FloatWeights, tokens: Tensor) -> None:
        def keep(index: int, moments: dict[str, Tensor]) -> None:
            self._write(_moments_file(index), moments)

        # An odd stride meets both the plain samples and the dialogues, which alternate.
        found = measure_sensitivity(
            floats, tokens[:: 7 if len(tokens) > 14 else 1], self.recipe.seed, keep
        )
        self._make(_SENSITIVITY, found.to_tensors)

    def _calibrate(self, floats: FloatWeights, tokens: Tensor) -> None:
        folder, recipe = self.folder, self.recipe
        if not folder.has(_SENSITIVITY):
            self._weigh(floats, tokens)
        sensitivity = Sensitivity.from_tensors(folder.read(_SENSITIVITY))
        carried = (
            recipe.graph_bytes
            + len(self.plan.tokenizer or b"")
            + (folder.path / NGRAM_TABLE).stat().st_size
        )
        room = int(recipe.max_size * 1e6) - carried if recipe.max_size else None
        grids = allot(self.config, recipe, sensitivity.costs, room)
        self._make(
            EMBEDDING,
            lambda: pack({"table": _calibrated_embedding(floats, grids["embedding"], sensitivity)}),
        )

        names = [*map(layer_file, range(self.config.n_layers)), HEAD]
        first = next((index for index, name in enumerate(names) if not folder.has(name)), None)
        if first is None:
            return
        start = next(
            (index for index in range(first, 0, -1) if folder.has(_streams_file(index))), 0
        )
        streams = folder.read(_streams_file(start)) if start else None
        streams = streams or {
            "ours": embed(stored_embedding(folder), tokens),
            "exact": floats.embed(tokens),
        }
        calibration = Calibration(floats, sensitivity, grids, **streams)
        for index in track(range(start, len(names)), "Quantizing", len(names) - start):
            if names[index] == HEAD:
                self._make(HEAD, lambda: pack_head(calibration.head()))
            elif not folder.has(names[index]):
                if not folder.has(_moments_file(index)):
                    self._weigh(floats, tokens)
                self._write(
                    names[index],
                    pack_layer(calibration.layer(index, folder.read(_moments_file(index)))),
                )
                if folder.kept:
                    self._write(
                        _streams_file(index + 1),
                        {"ours": calibration.ours, "exact": calibration.exact},
                    )
                folder.remove(_moments_file(index), _streams_file(index))
            elif not all(map(folder.has, names[index:])):
                calibration.layer(index, {}, stored_layer(folder, index))
