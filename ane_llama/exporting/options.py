"""Every option of an export, checked in one place before anything slow begins."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ane_llama.config import Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.options import check_fields
from ane_llama.pte.limits import MAX_SEQ_LENGTH, SEQ_LENGTH, settle_cache_size
from ane_llama.quantization.recipe import OPTION_NAMES, Recipe, difference

log = logging.getLogger(__name__)

CALIBRATION_TOKENS = 16384


@dataclass(frozen=True)
class Shapes:
    """All that lowering needs beside the weights."""

    seq_length: int
    cache_size: int
    max_seq_length: int
    splitting: Splitting
    backend: str
    compute_units: str | None
    dtype: str


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Named as the flags are. None means the default."""

    params: str | Path | None = None
    tokenizer: str | Path | None = None
    rope_scale_factor: float | None = None
    adapter: str | Path | None = None
    seq_length: int = SEQ_LENGTH
    max_seq_length: int = MAX_SEQ_LENGTH
    cache_size: int | None = None
    target_split_size: int = 1024
    max_splits: int = 8
    backend: str = "coreml"
    dtype: str | None = None
    compute_units: str | None = None
    coreml_quantize: str | None = None
    group_size: int | None = None
    zero_points: bool = False
    embedding_quantize: str | None = None
    rounding: str | None = None
    calibration: str | Path | None = None
    calibration_tokens: int | None = None
    max_size: float | None = None
    seed: int | None = None
    weights_dir: str | Path | None = None
    no_cache: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.weights_dir and self.no_cache:
            raise AneLlamaError(
                "`weights_dir` keeps the weights, and `no_cache` keeps nothing. Leave out one."
            )

    def settled_for(self, recipe: Recipe) -> tuple[Recipe, Shapes]:
        """For weights that are already made. An option of the recipe may only repeat what they were made with."""
        again = "Leave it out, or export the float checkpoint."
        for name in ("calibration", "weights_dir", "device"):
            if getattr(self, name) not in (None, "auto"):
                raise AneLlamaError(
                    f"`{name}` has no effect on a weights folder, which is already made. {again}"
                )
        for key, made in vars(recipe).items():
            name = OPTION_NAMES.get(key, key)
            if (
                name != "dtype"
                and (given := getattr(self, name, None)) is not False
                and given not in (None, made)
            ):
                raise AneLlamaError(
                    f"the weights were made with {difference(name, made, given)}. {again}"
                )
        if recipe.dtype == "fp32" and self.dtype == "fp16":
            raise AneLlamaError(
                f"`dtype=fp16` needs headroom, which these fp32 weights were not given. {again}"
            )
        if recipe.group_size and recipe.linears == "c4w" and self.backend != "xnnpack":
            raise AneLlamaError(
                "these weights are c4w in groups, which only `backend=xnnpack` runs. Add that."
            )
        dtype = self.dtype or (None if self.backend == "xnnpack" else recipe.dtype)
        if recipe.dtype == "fp16" and dtype != "fp16" and not recipe.linears:
            log.info(
                "The folder holds its weights in fp16, so only the arithmetic will be in fp32."
            )
        formats: dict[str, Any] = {
            OPTION_NAMES.get(key, key): getattr(recipe, key)
            for key in (*OPTION_NAMES, "group_size", "rounding", "zero_points")
        }
        return recipe, replace(self, dtype=dtype, **formats).settled()[1]

    def _check_grid(self) -> None:
        if self.backend == "xnnpack" and self.coreml_quantize == "lut4":
            raise AneLlamaError(
                "XNNPACK has no lookup tables, so lut4 needs `backend=coreml`. For the CPU, use c4w."
            )
        if not self.zero_points:
            return
        if self.backend == "xnnpack":
            raise AneLlamaError(
                "XNNPACK's integer kernels take only symmetric weights, so `zero_points` needs `backend=coreml`. "
                "For the CPU, export the float checkpoint without it."
            )
        if self.coreml_quantize == "lut4":
            raise AneLlamaError(
                "a lookup table has no zero point. Leave out `zero_points`, or use c4w."
            )
        if not (self.coreml_quantize or self.embedding_quantize):
            raise AneLlamaError(
                "`zero_points` has no effect here: it needs `coreml_quantize`. Add that, or leave it out."
            )

    def settled(self) -> tuple[Recipe, Shapes]:
        linears, on_cpu = self.coreml_quantize, self.backend == "xnnpack"
        four_bit = linears not in (None, "c8w")
        rounding = self.rounding or (linears and ("calibrated" if four_bit else "nearest"))
        calibrated = bool(linears) and rounding == "calibrated"

        for name, applies, need in (
            ("compute_units", not on_cpu, "`backend=coreml`"),
            ("rounding", bool(linears), "`coreml_quantize`"),
            ("calibration", calibrated, "`coreml_quantize` with calibrated rounding"),
            ("calibration_tokens", calibrated, "`coreml_quantize` with calibrated rounding"),
            ("max_size", four_bit and calibrated, "c4w, lut4 or b4w, with calibrated rounding"),
            (
                "group_size",
                linears == "b4w" or (on_cpu and four_bit),
                "`coreml_quantize=b4w`, or c4w on xnnpack",
            ),
        ):
            if getattr(self, name) is not None and not applies:
                raise AneLlamaError(
                    f"`{name}` has no effect here: it needs {need}. Add that, or leave it out."
                )
        self._check_grid()
        if on_cpu and self.dtype == "fp16":
            raise AneLlamaError("`backend=xnnpack` computes in fp32. Leave out `dtype=fp16`.")
        if on_cpu and self.group_size and self.group_size % 32:
            raise AneLlamaError(
                f"XNNPACK needs a `group_size` that is a multiple of 32, not {self.group_size}."
            )
        if not 0 <= (self.seed or 0) < 2**63:
            raise AneLlamaError(f"`seed` must be 0 to 2**63 - 1, not {self.seed}.")

        cache_size = settle_cache_size(self.seq_length, self.max_seq_length, self.cache_size)
        recipe = Recipe(
            dtype=self.dtype or ("fp32" if on_cpu else "fp16"),
            linears=linears,
            group_size=self.group_size or (32 if linears == "b4w" else None),
            embedding=self.embedding_quantize or (linears and "8,0"),
            rounding=rounding,
            calibration=Path(self.calibration) if self.calibration else None,
            calibration_tokens=(self.calibration_tokens or CALIBRATION_TOKENS) if calibrated else 0,
            max_size=self.max_size,
            seed=self.seed or 0,
            zero_points=self.zero_points,
            trades_embedding=four_bit and calibrated and not self.embedding_quantize,
        )
        if recipe.embedding:
            _ = recipe.embedding_format  # which checks it
        splitting = Splitting(self.target_split_size, self.max_splits)
        units = self.compute_units or (None if on_cpu else "cpu_and_ne")
        return recipe, Shapes(
            self.seq_length,
            cache_size,
            self.max_seq_length,
            splitting,
            self.backend,
            units,
            recipe.dtype,
        )
