"""A model as lm-evaluation-harness wants one.

It tokenizes, cuts and stops as the harness's Hugging Face model does.
"""

import io
import logging
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.evaluator import simple_evaluate
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ane_llama.errors import AneLlamaError
from ane_llama.progress import quiet_libraries, track
from ane_llama.pte.signature import Signature
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.model import Model
from ane_llama.runtime.reply import Reply
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session

log = logging.getLogger(__name__)

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_EAGER_ROWS = 32
_USUAL_LENGTH = 2048  # the harness's, for a model that states none
_PROBLEM_LENGTH = 400


def _longest_input(signature: Signature) -> int:
    limits = [signature.rope_limit]
    for group in signature.interface.groups.values():
        limits.append(group.trained_length or _USUAL_LENGTH)
        if group.sinks:
            limits.append(group.window)
    return min(filter(None, limits))


class _Harnessed(TemplateLM):
    def __init__(self, model: Model):
        super().__init__()
        self._model = model
        self._tokenizer = model.tokenizer
        self._defaults = model.signature.generation
        self.max_length = _longest_input(model.signature)
        # The harness ends at the checkpoint's own stop tokens, which are fewer than a runner's.
        ends = self._tokenizer.named_id("eos_token"), *model.signature.stop_ids
        self._stop_ids = [id_ for id_ in ends if id_ is not None] or list(self._tokenizer.stop_ids)

    @property
    def eot_token_id(self) -> int:
        return next(iter(self._stop_ids), 0)

    @property
    def prefix_token_id(self) -> int:
        bos = self._tokenizer.named_id("bos_token")
        return self.eot_token_id if bos is None else bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string, special=True)
        return self._tokenizer.encode_prompt(string)

    def _session(self, longest: int) -> Session:
        """A checkpoint gets a cache that holds every request. A .pte is scored as it would run."""
        model = self._model
        if model.signature.backend == "eager":
            cache_size = max(min(longest, self.max_length) - 1, 1)
            return model.resized(_EAGER_ROWS, cache_size, n_sinks=0).session
        if longest > model.signature.cache_size + 1:
            log.warning(
                "cache_size %d is shorter than a request of %d: the scores include eviction.",
                model.signature.cache_size,
                longest,
            )
        return model.session

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [
            ((context + ending)[-self.max_length - 1 :], len(ending))
            for _, context, ending in requests
        ]
        session = self._session(max((len(ids) - 1 for ids, _ in pairs), default=1))
        # In this order the choices of one question follow each other, and share it in the cache.
        order = sorted(range(len(pairs)), key=pairs.__getitem__)
        scores = {i: _score(session, *pairs[i]) for i in track(order, "Scoring", len(pairs))}
        return [scores[index] for index in range(len(pairs))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        by_text = [self._windows(request.args[0]) for request in requests]
        windows = [(None, context, ending) for own in by_text for context, ending in own]
        scores = (score for score, _ in self._loglikelihood_tokens(windows))
        return [sum(islice(scores, len(own))) for own in by_text]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return [make_disjoint_window(window) for window in windows]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        jobs = [self._job(request, seed) for seed, request in enumerate(requests)]
        lengths = [len(ids) + (options.n_steps or 0) for ids, options in jobs]
        session = self._session(max(lengths, default=1))
        return [self._generate(session, *job) for job in track(jobs, "Generating", len(jobs))]

    def _generate(self, session: Session, ids: list[int], options: DecodingOptions) -> str:
        reused = session.manager.reuse(ids, session.manager.n_sinks)
        result = Generation(session.engine.name, ids, reused_tokens=reused)
        sampler = Sampler(options, self._tokenizer.vocab_size, ids, defaults=self._defaults)
        stops = options.stop_texts(self._defaults)
        reply = Reply(self._tokenizer, stops=stops)
        new_ids = decode(
            session, result, sampler, self._model.drafter(), self._stop_ids, reply.push
        )
        return postprocess_generated_text(self._tokenizer.decode(new_ids), list(stops), None)

    def _job(self, request: Any, seed: int) -> tuple[list[int], DecodingOptions]:
        prompt, settings = request.args[:2]
        given = dict(normalize_gen_kwargs(settings))
        stops, count = given.pop("until"), given.pop("max_gen_toks")
        del given["do_sample"]  # without it, the temperature has become 0
        if given.get("num_beams") == 1:
            del given["num_beams"]
        unknown = sorted(given.keys() - _SAMPLING)
        if unknown:
            raise AneLlamaError(
                f'a task sets "{unknown[0]}" in its generation_kwargs, which is not built. '
                "Remove it."
            )
        if count >= self.max_length:
            raise AneLlamaError(
                f"a task generates {count} tokens, and the model takes {self.max_length}. "
                "Lower its max_gen_toks."
            )
        # The harness is greedy unless a task says otherwise. The rest is as in transformers.
        given.setdefault("temperature", 0.0)
        given.setdefault("top_p", self._defaults.top_p or 1.0)
        options = DecodingOptions(seed=seed, n_steps=count, stop=list(filter(None, stops)), **given)
        ids = self.tok_encode(prompt)[count - self.max_length :]
        return ids or [self.prefix_token_id], options


def _score(session: Session, ids: list[int], count: int) -> tuple[float, bool]:
    """The log probability of the last `count` ids, and whether each was the likeliest."""
    first = max(len(ids) - count, 1)
    reused = session.manager.reuse(ids[:first], session.manager.n_sinks)
    for _ in session.feed(ids[reused : first - 1]):
        pass
    total, greedy = 0.0, True
    for step in session.feed(ids[first - 1 : -1]):
        log_probabilities = step.logits().log_softmax(-1)
        end = session.manager.position + 1
        targets = torch.tensor(ids[end - step.rows : end])
        total += log_probabilities.gather(1, targets[:, None]).sum().item()
        greedy &= torch.equal(log_probabilities.argmax(1), targets)
    return total, greedy


def find_tasks(names: Sequence[str], include_path: Path | None) -> tuple[TaskManager, list[str]]:
    """The names may hold wildcards."""
    if include_path and not include_path.is_dir():
        raise AneLlamaError(
            f"{include_path} is not a folder. "
            "Give `include_path` the one with the tasks' YAML files."
        )
    with quiet_libraries():
        manager = TaskManager(include_path=include_path)
    matches = {name: manager.match_tasks([name]) for listed in names for name in listed.split(",")}
    missing = [name for name, found in matches.items() if not found]
    if missing:
        raise AneLlamaError(
            f'there is no task "{missing[0]}". `lm-eval ls tasks` lists those of the harness, '
            "and `include_path` adds a folder of your own."
        )
    return manager, list(dict.fromkeys(name for found in matches.values() for name in found))


def run_tasks(
    model: Model, manager: TaskManager, names: Sequence[str], limit: int | None
) -> dict[str, dict[str, Any]]:
    """The harness's results: by task, a value for each "metric,filter"."""
    # Its pool for standard errors forks a process that has threads, and can then hang.
    os.environ["DISABLE_MULTIPROC"] = "1"
    try:
        with redirect_stdout(io.StringIO()):  # the harness prints its progress there
            report = simple_evaluate(
                _Harnessed(model),
                tasks=list(names),
                task_manager=manager,
                limit=limit,
                log_samples=False,
            )
    except AneLlamaError:
        raise
    except Exception as error:  # a task is a program with data to fetch, and can fail in any way
        problem = " ".join(str(error).split())[:_PROBLEM_LENGTH]
        raise AneLlamaError(
            f"lm-evaluation-harness failed ({type(error).__name__}: {problem}). "
            "Check the task's file, and that its data set can be reached."
        ) from error
    return report["results"]
