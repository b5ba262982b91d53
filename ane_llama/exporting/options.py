"""Every option of an export, checked in one place before anything slow begins."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from ane_llama.config import Splitting
from ane_llama.errors import AneLlamaError
from ane_llama.exporting.backends import BACKENDS, Backend
from ane_llama.options import check_fields
from ane_llama.pte.limits import Lengths, resolve_lengths
from ane_llama.quantization.recipe import OPTION_NAMES, Recipe, difference
from ane_llama.quantization.scheme import Scheme

log = logging.getLogger(__name__)

CALIBRATION_TOKENS = 16384
_BLOCK_SIZE = 32  # of b4w
_AGAIN = "Leave it out, or export the float checkpoint."


@dataclass(frozen=True)
class Target:
    """All that lowering needs beside the weights."""

    lengths: Lengths
    splitting: Splitting
    backend: Backend
    compute_units: str | None
    dtype: str
    prefill_length: int | None = None
    traced_rows: int | None = None  # stands for any number, where the pieces are flexible
    row_cost: float = 0.0

    @property
    def most_rows(self) -> int:
        return self.prefill_length or self.lengths.seq_length

    @property
    def lowered_rows(self) -> tuple[int, ...]:
        """Of each copy of the body's graph."""
        is_wide_apart = self.prefill_length and not self.traced_rows
        return (self.lengths.seq_length, self.most_rows) if is_wide_apart else (self.most_rows,)


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Named as the flags are. None means the default."""

    params: str | Path | None = None
    tokenizer: str | Path | None = None
    rope_scale_factor: float | None = None
    adapter: str | Path | None = None
    seq_length: int | None = None
    prefill_length: int | None = None
    max_seq_length: int | None = None
    cache_size: int | None = None
    target_split_size: int = Splitting.target_size
    max_splits: int | None = None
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
    force: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.weights_dir and self.no_cache:
            raise AneLlamaError(
                "`weights_dir` keeps the weights, and `no_cache` keeps nothing. Leave out one."
            )
        if not 0 <= (self.seed or 0) < 2**63:
            raise AneLlamaError(f"`seed` must be 0 to 2**63 - 1, not {self.seed}.")
        rows = self.seq_length or self.chosen_backend.fixed_rows
        resolve_lengths(rows, self.cache_size, self.max_seq_length)
        if self.prefill_length and self.prefill_length < rows:
            raise AneLlamaError(
                f"`prefill_length` {self.prefill_length} is under `seq_length` {rows}. "
                "Raise it, or leave it out."
            )

    @property
    def chosen_backend(self) -> Backend:
        return BACKENDS[self.backend]

    def recipe(self) -> Recipe:
        """For a float checkpoint."""
        name, linears = self.coreml_quantize, None
        if name:
            group_size = self.group_size or (_BLOCK_SIZE if name == "b4w" else None)
            linears = Scheme.of_linears(name, group_size, self.zero_points)
        few_bits = linears is not None and linears.bits < 8
        rounding = self.rounding or (name and ("calibrated" if few_bits else "nearest"))
        calibrated = linears is not None and rounding == "calibrated"
        self._refuse_idle_options(few_bits, calibrated)
        embedding = self.embedding_quantize or (name and "8,0")
        recipe = Recipe(
            dtype=self.dtype or self.chosen_backend.dtypes[0],
            linears=linears,
            embedding=Scheme.of_embedding(embedding, self.zero_points) if embedding else None,
            rounding=rounding,
            calibration=Path(self.calibration) if self.calibration else None,
            calibration_tokens=(self.calibration_tokens or CALIBRATION_TOKENS) if calibrated else 0,
            max_size=self.max_size,
            seed=self.seed or 0,
            trades_embedding=few_bits and calibrated and not self.embedding_quantize,
        )
        self._check_backend(recipe)
        if self.zero_points and linears and linears.tabled:
            raise AneLlamaError(
                "a lookup table has no zero point. Leave out `zero_points`, or use c4w."
            )
        return recipe

    def _refuse_idle_options(self, few_bits: bool, calibrated: bool) -> None:
        quantized = self.coreml_quantize is not None
        in_groups = self.coreml_quantize == "b4w" or (few_bits and self.chosen_backend.groups_c4w)
        for name, applies, need in (
            ("rounding", quantized, "`coreml_quantize`"),
            ("zero_points", quantized or self.embedding_quantize, "`coreml_quantize`"),
            ("calibration", calibrated, "`coreml_quantize` with calibrated rounding"),
            ("calibration_tokens", calibrated, "`coreml_quantize` with calibrated rounding"),
            ("max_size", few_bits and calibrated, "4 bits or fewer, with calibrated rounding"),
            ("group_size", in_groups, "`coreml_quantize=b4w`, or c4w on xnnpack"),
        ):
            if getattr(self, name) and not applies:
                raise _no_effect(name, need)

    def _check_backend(self, recipe: Recipe) -> None:
        backend, linears = self.chosen_backend, recipe.linears
        if self.compute_units and backend.default_units is None:
            raise _no_effect("compute_units", "`backend=coreml`")
        if self.dtype and self.dtype not in backend.dtypes:
            raise AneLlamaError(
                f"`backend={backend.name}` computes in {backend.dtypes[0]}. "
                f"Leave out `dtype={self.dtype}`."
            )
        if linears and linears.tabled and not backend.has_tables:
            raise AneLlamaError(
                f"{backend.title} has no lookup tables, so {linears.name} needs `backend=coreml`. "
                "For the CPU, use c4w."
            )
        if recipe.zero_points and not backend.has_zero_points:
            raise AneLlamaError(
                f"{backend.title}'s integer kernels take only symmetric weights, so `zero_points` "
                "needs `backend=coreml`. For the CPU, export the float checkpoint without it."
            )
        if linears is None or linears.group_size is None:
            return
        if linears.group_size % backend.group_multiple:
            raise AneLlamaError(
                f"{backend.title} needs a `group_size` that is a multiple of "
                f"{backend.group_multiple}, not {linears.group_size}."
            )
        if linears.name == "c4w" and not backend.groups_c4w:
            raise AneLlamaError(
                "these weights are c4w in groups, which only `backend=xnnpack` runs. Add that."
            )

    def check_against(self, recipe: Recipe, embedding: str | None) -> None:
        """For weights that are already made. An option may only repeat what they were made with."""
        for name in ("calibration", "weights_dir", "device"):
            if getattr(self, name) not in (None, "auto"):
                raise AneLlamaError(
                    f"`{name}` has no effect on a weights folder, which is already made. {_AGAIN}"
                )
        options = self
        if self.embedding_quantize:
            spelled = Scheme.of_embedding(self.embedding_quantize).name
            options = replace(self, embedding_quantize=spelled)
        for key, made in (recipe.to_json() | {"embedding": embedding}).items():
            name = OPTION_NAMES.get(key, key)
            given = getattr(options, name, None)
            if name != "dtype" and given is not None and given is not False and given != made:
                raise AneLlamaError(
                    f"the weights were made with {difference(name, made, given)}. {_AGAIN}"
                )
        self._check_backend(recipe)
        if recipe.dtype == "fp32" and self.dtype == "fp16":
            raise AneLlamaError(
                f"`dtype=fp16` needs headroom, which these fp32 weights were not given. {_AGAIN}"
            )
        if recipe.dtype == "fp16" and self.dtype_for(recipe) != "fp16" and not recipe.linears:
            log.info(
                "The folder holds its weights in fp16, so only the arithmetic will be in fp32."
            )

    def dtype_for(self, recipe: Recipe) -> str:
        dtypes = self.chosen_backend.dtypes
        return self.dtype or (recipe.dtype if recipe.dtype in dtypes else dtypes[0])


def _no_effect(name: str, need: str) -> AneLlamaError:
    return AneLlamaError(
        f"`{name}` has no effect here: it needs {need}. Add that, or leave it out."
    )
