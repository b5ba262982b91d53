"""The shapes that a file gets, from the options, the backend and the model."""

from ane_llama.config import Splitting
from ane_llama.exporting.options import ExportOptions, Target
from ane_llama.model.spec import ModelConfig
from ane_llama.pte.limits import SEQ_LENGTH, resolve_lengths
from ane_llama.quantization.budget import matrix_shapes
from ane_llama.quantization.recipe import Recipe

_PRIMES = (1009, 1013, 1019, 1021)  # over any number of heads


def choose_target(given: ExportOptions, recipe: Recipe, config: ModelConfig) -> Target:
    backend = given.chosen_backend
    flexible = bool(backend.row_cost) and all(mixer.takes_any_rows for mixer in config.mixers())
    default_rows = SEQ_LENGTH if flexible else backend.fixed_rows
    rows = given.seq_length or min(default_rows, given.prefill_length or default_rows)
    lengths = resolve_lengths(
        rows, given.cache_size, given.max_seq_length, config.reach, config.rope_limit
    )
    prefill_rows = given.prefill_length or min(backend.prefill_length, lengths.cache_size)
    return Target(
        lengths,
        Splitting(given.target_split_size, given.max_splits or backend.max_splits),
        backend,
        given.compute_units or backend.default_units,
        given.dtype_for(recipe),
        prefill_length=prefill_rows if prefill_rows > rows else None,
        traced_rows=_telling_prime(config, rows) if flexible else None,
        # Whoever names a `seq_length` asks for drafts of that size.
        row_cost=backend.row_cost if flexible and not given.seq_length else 0.0,
    )


def _telling_prime(config: ModelConfig, rows: int) -> int:
    """A number of rows whose multiples cannot be taken for any other size in the graph."""
    sizes = {rows, *(size for shape in matrix_shapes(config).values() for size in shape)}
    return next(prime for prime in _PRIMES if all(size % prime for size in sizes))
