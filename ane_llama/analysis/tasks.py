"""A model as lm-evaluation-harness wants one. It tokenizes, cuts and stops as the harness's Hugging Face model does."""

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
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
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.model import Model
from ane_llama.runtime.reply import Reply
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import TextStream

log = logging.getLogger(__name__)

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_EAGER_ROWS = 32


class _Harnessed(TemplateLM):
    def __init__(self, model: Model):
        super().__init__()
        self._model, self._tokenizer, config = model, model.tokenizer, model.signature.config
        limits = (config.trained_length or 2048, config.sliding_window, config.rope_limit)
        self.max_length = min(filter(None, limits))
        ends = self._tokenizer.named_id("eos_token"), *config.stop_ids
        self._stop_ids = [id_ for id_ in ends if id_ is not None] or list(self._tokenizer.stop_ids)

    @property
    def eot_token_id(self) -> int:
        return next(iter(self._stop_ids), 0)

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (bos := self._tokenizer.named_id("bos_token")) is None else bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode(string, special=True)
        return self._tokenizer.encode_prompt(string)

    def _session(self, longest: int) -> Session:
        """A checkpoint gets a cache that holds every request. A .pte has its own, and is scored as it would run."""
        model = self._model
        if model.signature.backend == "eager":
            return model.resized(
                _EAGER_ROWS, max(min(longest, self.max_length) - 1, 1), n_sinks=0
            ).session
        if longest > (size := model.signature.cache_size) + 1:
            log.warning(
                "cache_size %d is shorter than a request of %d: the scores include eviction.",
                size,
                longest,
            )
        return model.session

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [
            ((context + ending)[-self.max_length - 1 :], len(ending))
            for _, context, ending in requests
        ]
        session, results = self._session(max((len(ids) - 1 for ids, _ in pairs), default=1)), {}
        # In this order the choices of one question follow each other, and share its place in the cache.
        for index in track(sorted(range(len(pairs)), key=pairs.__getitem__), "Scoring", len(pairs)):
            ids, count = pairs[index]
            first = max(len(ids) - count, 1)
            for _step in session.feed(
                ids[session.manager.reuse(ids[:first], session.manager.n_sinks) : first - 1]
            ):
                pass
            total, greedy = 0.0, True
            for step in session.feed(ids[first - 1 : -1]):
                logits, end = step.logits().log_softmax(-1), session.manager.position + 1
                targets = torch.tensor(ids[end - len(logits) : end])
                total += logits.gather(1, targets[:, None]).sum().item()
                greedy &= torch.equal(logits.argmax(1), targets)
            results[index] = total, greedy
        return [results[index] for index in range(len(pairs))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = [
            list(get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1))
            for ids in texts
        ]
        scores = iter(
            self._loglikelihood_tokens(
                [(None, *make_disjoint_window(w)) for own in windows for w in own]
            )
        )
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        jobs = [
            self._job(request.args[0], request.args[1], seed)
            for seed, request in enumerate(requests)
        ]
        session = self._session(
            max((len(ids) + (options.n_steps or 0) for ids, options in jobs), default=1)
        )
        texts = []
        for ids, options in track(jobs, "Generating", len(jobs)):
            result = Generation(
                "", ids, reused_tokens=session.manager.reuse(ids, session.manager.n_sinks)
            )
            sampler = Sampler(options, self._tokenizer.vocab_size, ids)
            reply = Reply(TextStream(self._tokenizer, ()), options.stop, ())
            made = decode(
                session, result, sampler, self._model.drafter(), self._stop_ids, reply.push
            )
            texts.append(
                postprocess_generated_text(self._tokenizer.decode(made), list(options.stop), None)
            )
        return texts

    def _job(
        self, prompt: str, settings: dict[str, Any], seed: int
    ) -> tuple[list[int], DecodingOptions]:
        given = dict(normalize_gen_kwargs(settings))
        stop, count, _ = (given.pop(key) for key in ("until", "max_gen_toks", "do_sample"))
        if unknown := sorted(
            key for key in given.keys() - _SAMPLING if (key, given[key]) != ("num_beams", 1)
        ):
            raise AneLlamaError(
                f'a task sets "{unknown[0]}" in its generation_kwargs, which is not built. Remove it.'
            )
        if count >= self.max_length:
            raise AneLlamaError(
                f"a task generates {count} tokens, and the model takes {self.max_length}. Lower its max_gen_toks."
            )
        sampling: dict[str, Any] = {"top_p": 1.0, "temperature": 0.0}
        sampling |= {key: given[key] for key in given.keys() & _SAMPLING}
        options = DecodingOptions(
            seed=seed, n_steps=count, stop=list(filter(None, stop)), **sampling
        )
        return self.tok_encode(prompt)[count - self.max_length :] or [self.prefix_token_id], options


def find_tasks(names: Sequence[str], include_path: Path | None) -> tuple[TaskManager, list[str]]:
    """The names may hold wildcards."""
    if include_path and not include_path.is_dir():
        raise AneLlamaError(
            f"{include_path} is not a folder. Give `include_path` the one with the tasks' YAML files."
        )
    with quiet_libraries():
        manager = TaskManager(include_path=include_path)
    matches = {name: manager.match_tasks([name]) for listed in names for name in listed.split(",")}
    if missing := [name for name, found in matches.items() if not found]:
        raise AneLlamaError(
            f'there is no task "{missing[0]}". `lm-eval ls tasks` lists those of the harness, and `include_path` adds '
            "a folder of your own."
        )
    return manager, list(dict.fromkeys(name for found in matches.values() for name in found))


def run_tasks(
    model: Model, manager: TaskManager, names: Sequence[str], limit: int | None
) -> dict[str, dict[str, Any]]:
    """The harness's results: by task, a value for each "metric,filter"."""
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
    except (
        Exception
    ) as error:  # a task is a program, with data to download, and can fail in any way
        raise AneLlamaError(
            f"lm-evaluation-harness failed ({type(error).__name__}: {' '.join(str(error).split())[:400]}). Check the "
            "task's file, and that its data set can be reached."
        ) from error
    return report["results"]
