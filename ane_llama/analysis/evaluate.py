"""Score a model on a text, by llama.cpp's protocol so that figures compare, or on tasks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.analysis.source import FILE, Inputs, Several, Source, with_source
from ane_llama.checkpoints import Checkpoint
from ane_llama.checkpoints.probing import resolved
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU, choose_device
from ane_llama.model.scoring import Score
from ane_llama.options import TEXT, Rule
from ane_llama.progress import track
from ane_llama.runtime.model import Model
from ane_llama.runtime.session import Session
from ane_llama.tokenizers.text import windows

log = logging.getLogger(__name__)

WINDOWS, WINDOW_SIZE = 16, 512
_EAGER_ROWS = 128

TaskScores = dict[str, dict[str, Any]]  # by task, a value for each "metric,filter"


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Source):
    device: str | None = None
    text: Path | None = None
    reference: str | None = None
    windows: int | None = None
    window_size: int | None = None
    tasks: tuple[str, ...] = ()
    include_path: Path | None = None
    limit: int | None = None

    def rules(self) -> dict[str, Rule | Several]:
        return super().rules() | {"text": FILE, "include_path": FILE, "tasks": Several(TEXT)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.text or self.tasks):
            raise AneLlamaError("give `text` with a file, or `tasks`, or both.")
        if not self.text:
            self.refuse(("windows", "window_size"), "without `text`")
        if not self.tasks:
            self.refuse(("include_path", "limit"), "without `tasks`")
        elif not find_spec("lm_eval"):
            raise AneLlamaError("`tasks` needs lm-evaluation-harness. Run `pip install lm-eval`.")
        if self.model and not self.reference:
            self.refuse(("rope_scale_factor", "adapter"), "on a .pte")
            if self.device not in ("auto", "cpu"):
                self.refuse(("device",), "on a .pte, which runs on its own engine")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A figure that was not asked for is None."""

    perplexity: float | None = None
    kl: float | None = None
    top1: float | None = None
    tokens: int | None = None
    engine: str
    tasks: TaskScores | None = None
    reference_tasks: TaskScores | None = None


def evaluate(source: str | Path | None = None, /, **options: Any) -> Evaluation:
    """Score a .pte or a checkpoint. The options are named as the flags of `ane-llama eval` are."""
    given = EvalOptions(**with_source(source, options))
    device = choose_device(given.device) if given.checkpoint or given.reference else CPU
    model = given.open(device)
    reference = _open_reference(given, model, device)
    if given.tasks:
        from ane_llama.analysis.tasks import find_tasks, run_tasks

        tasks = find_tasks(given.tasks, given.include_path)  # refuse a bad name before any wait

    figures: dict[str, Any] = {}
    if given.text:
        count, size = given.windows or WINDOWS, given.window_size or WINDOW_SIZE
        score = _score_text(model, reference, given.text, count, size)
        figures |= {"perplexity": score.perplexity, "tokens": score.tokens}
        if reference:
            figures |= {"kl": score.kl, "top1": score.top1}
    if given.tasks:
        with _downloads_unreported():
            figures["tasks"] = run_tasks(model, *tasks, given.limit)
            if reference:
                figures["reference_tasks"] = run_tasks(reference, *tasks, given.limit)
    return Evaluation(engine=model.session.engine.name if given.model else "eager", **figures)


def _open_reference(given: EvalOptions, model: Model, device: torch.device) -> Model | None:
    if given.reference is None:
        return None
    if given.model:  # a .pte needs no options for reading, so they are the reference's
        inputs: Inputs = replace(given, model=None, engine=None, checkpoint=given.reference)
    elif given.reference == given.checkpoint:  # the base of an adapter
        inputs = replace(given, adapter=None)
    else:
        inputs = Inputs(checkpoint=given.reference)
    source = inputs.open_checkpoint(resolve=False)
    if source.config.vocab_size != model.signature.vocab_size:
        raise AneLlamaError(
            f"the model has a vocabulary of {model.signature.vocab_size} and the reference has "
            f"{source.config.vocab_size}. Give `reference` the checkpoint that the model came from."
        )
    if isinstance(source, Checkpoint):  # probing what its settings leave open needs a tokenizer
        source = resolved(replace(source, named_tokenizer=model.tokenizer))
    return from_checkpoint(source, tokenizer=model.tokenizer, device=device)


@contextmanager
def _downloads_unreported() -> Iterator[None]:
    """Otherwise `datasets` tells a server about each data set that it loads, even a local file."""
    from datasets import config

    before = config.HF_UPDATE_DOWNLOAD_COUNTS
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS = before


def _session(model: Model, size: int) -> Session:
    """A .pte is scored as it would run. A checkpoint sees all of a window that it was made to."""
    if model.signature.backend != "eager":
        return model.session
    groups = model.signature.interface.groups.values()
    seen = max(min(size, group.window or size) for group in groups)
    return model.resized(min(_EAGER_ROWS, size), seen - 1, n_sinks=0).session


def _score_text(model: Model, reference: Model | None, text: Path, count: int, size: int) -> Score:
    """The second half of each window, every window from an empty cache."""
    later = islice(windows(text, model.tokenizer, size), count)
    first = next(later)  # refuse a bad text before loading weights
    session = _session(model, size)
    reference_session = _session(reference, size) if reference else None
    cache_size = session.manager.cache_size
    if cache_size < size - 2:
        message = "cache_size %d is shorter than a window of %d: the score includes eviction."
        log.warning(message, cache_size, size)

    score, done, half = Score(), 0, size // 2
    for window in track(chain([first], later), "Evaluating", count):
        logits = session.logits_after(window[:-1], half)
        expected = reference_session.logits_after(window[:-1], half) if reference_session else None
        score.add(logits, targets=torch.tensor(window[half + 1 :]), reference=expected)
        done += 1
    if done < count:
        log.warning("%s holds %d of the %d windows asked for.", text, done, count)
    return score
