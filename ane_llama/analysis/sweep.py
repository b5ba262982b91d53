"""Quality, memory and time over cache sizes, with a text streamed through the real InputManager."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ane_llama.analysis.device_cost import Chip, check_estimable, estimate, find_chip
from ane_llama.analysis.recall import plant, recall
from ane_llama.analysis.source import FILE, Several, Source, with_source
from ane_llama.analysis.sweep_advice import advice, export_options, recall_counts, recommend
from ane_llama.analysis.sweep_rows import Baseline, Case, Row, csv_text, measure
from ane_llama.errors import AneLlamaError
from ane_llama.files import check_outputs, replacing
from ane_llama.options import OPTIONS, SWITCH, TEXT, Rule
from ane_llama.progress import track
from ane_llama.pte.signature import Quantization, Signature
from ane_llama.quantization.folder import is_weights_folder
from ane_llama.runtime.input_manager import check_sinks, default_sinks
from ane_llama.runtime.model import Model
from ane_llama.tokenizers.text import windows

log = logging.getLogger(__name__)

_DEFAULT_SIZES = 5
_ALIGNMENT = 32  # the Neural Engine pads the mask's axis, cache_size + seq_length, to this


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Source):
    text: Path | None = None
    tokens: int = 2048
    cache_size: tuple[int, ...] = ()
    n_sinks: tuple[int, ...] = ()
    eviction: tuple[str, ...] = ()
    seq_length: tuple[int, ...] = ()
    tolerance: float = 5
    recall: bool = False
    chip: str | None = None
    plot: Path | None = None
    csv: Path | None = None

    def rules(self) -> dict[str, Rule | Several]:
        lists = ("cache_size", "n_sinks", "eviction", "seq_length")
        return {
            **super().rules(),
            **{name: Several(OPTIONS[name]) for name in lists},
            **dict.fromkeys(("text", "plot", "csv"), FILE),
            "recall": SWITCH,
            "chip": TEXT,
        }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model:
            self.refuse(("rope_scale_factor", "adapter"), "on a .pte")
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise AneLlamaError(f"`plot` writes a .png, .svg or .pdf, not {self.plot.name}.")
        if self.plot and not find_spec("matplotlib"):
            raise AneLlamaError("`plot` needs matplotlib. Run `pip install matplotlib`.")


@dataclass(frozen=True)
class Sweep:
    rows: list[Row]
    baseline: Baseline
    scored_tokens: tuple[int, int]  # the first and the last
    recommended: Row
    advice: str
    export_options: dict[str, Any]
    chip: str | None


def sweep(source: str | Path | None = None, /, **options: Any) -> Sweep:
    """Compare caches for a checkpoint or a .pte. The options are named as the flags are."""
    given = SweepOptions(**with_source(source, options))
    text = FILE.check("text", given.text)
    chip = None if given.chip is None else find_chip(given.chip)
    model = given.open()
    check_outputs([path for path in (given.csv, given.plot) if path], [text, *model.files])
    exported = _as_exported(given, model.signature)
    if chip:
        check_estimable(exported.quantization)
    cases = _cases(given, model.signature)
    ids = next(windows(text, model.tokenizer, given.tokens))

    *rows, largest = _measure_all(model, cases, ids, given.recall, chip, exported.quantization)
    if given.model:
        message = (
            "Smaller caches are masked down, so each step time is that of the exported size, %d."
        )
        log.info(message, largest.cache_size)
    # The last token is only a target, and the one before it needs no slot to see itself.
    baseline = Baseline(**asdict(largest), full_context=largest.cache_size >= given.tokens - 2)
    by_recall = recall_counts(rows, baseline)
    recommended = recommend(rows, given.tolerance / 100, by_recall)
    result = Sweep(
        rows=rows,
        baseline=baseline,
        scored_tokens=(given.tokens - given.tokens // 2, given.tokens - 1),
        recommended=recommended,
        advice=advice(recommended, given.tolerance, by_recall),
        export_options=export_options(given, exported, recommended),
        chip=chip.name if chip else None,
    )
    _write_outputs(given, result)
    return result


def default_sizes(largest: int, seq_length: int) -> list[int]:
    """Halving down from the largest, and aligned where that leaves any."""
    halves = {max(largest >> halvings, 1) for halvings in range(_DEFAULT_SIZES)}
    aligned = {size - (size + seq_length) % _ALIGNMENT for size in halves}
    return sorted(size for size in aligned if size > 0) or sorted(halves)


def _as_exported(given: SweepOptions, signature: Signature) -> Signature:
    """With the weights that the recommended export would have: a float checkpoint goes to c4w."""
    if given.checkpoint is None or is_weights_folder(Path(given.checkpoint)):
        return signature
    return replace(signature, quantization=Quantization("c4w", embedding="8,0"))


def _largest_cache(given: SweepOptions, signature: Signature) -> int:
    if given.model:
        return signature.cache_size
    limits = [given.tokens, signature.rope_limit]
    for group in signature.interface.groups.values():
        if group.sinks:
            limits += [group.trained_length, group.window]
    return min(limit for limit in limits if limit) - 1


def _cases(given: SweepOptions, signature: Signature) -> list[Case]:
    """Every combination that the options ask for, and last the baseline."""
    largest = _largest_cache(given, signature)
    lengths = given.seq_length or (signature.seq_length,)
    sizes = given.cache_size or default_sizes(min(largest, given.tokens // 2), lengths[0])
    policies: Sequence[str | None] = given.eviction or (None,)
    cases = [
        Case(size, n_sinks, rows, eviction=eviction)
        for size in sizes
        for n_sinks in given.n_sinks or (default_sinks(size),)
        for rows in lengths
        for eviction in policies
    ]
    for case in cases:
        check_sinks(case.n_sinks, case.cache_size)
        signature.check_rope_limit(case.cache_size)
        if given.model and (case.cache_size > largest or case.seq_length != signature.seq_length):
            raise AneLlamaError(
                f"{given.model} has cache_size {largest} and seq_length {signature.seq_length}, "
                f"so it cannot run {case.cache_size} and {case.seq_length}. "
                "Sweep the checkpoint with `checkpoint`."
            )
    policy = "sinks" if given.eviction else None
    return [*cases, Case(largest, default_sinks(largest), lengths[0], eviction=policy)]


def _measure_all(
    model: Model,
    cases: Sequence[Case],
    ids: Sequence[int],
    with_recall: bool,
    chip: Chip | None,
    weights: Quantization,
) -> list[Row]:
    """Every row scores the second half of the same ids, and is asked for the same facts."""
    quiz = plant(ids, model.tokenizer) if with_recall else None
    rows = []
    for case in track(cases, "Sweeping", len(cases)):
        resized = model.resized(case.seq_length, case.cache_size, case.n_sinks, case.eviction)
        session = resized.session
        row = measure(session, case, ids, len(ids) // 2)
        if quiz:
            row = replace(row, recall=recall(session, quiz))
        if chip:
            exported = replace(session.signature, cache_size=case.cache_size, quantization=weights)
            cost = estimate(exported, chip)
            row = replace(
                row,
                estimated_tokens_per_s=cost.tokens_per_s,
                estimated_memory_bytes=cost.memory_bytes,
            )
        rows.append(row)
    return rows


def _write_outputs(given: SweepOptions, result: Sweep) -> None:
    if given.csv:
        with replacing(given.csv) as partial_file:
            partial_file.write_text(csv_text(result.rows), newline="")
    if given.plot:
        from ane_llama.analysis.plot import plot

        name = Path(given.model or str(given.checkpoint)).name
        first, last = result.scored_tokens
        plot(result.rows, result.baseline, f"{name}, tokens {first} to {last}", given.plot)
