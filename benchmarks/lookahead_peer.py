"""ExecuTorch's own lookahead decoder and cache manager, over the network of our XNNPACK file.

Its calls then differ from ours by the method alone.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.static_attention import StaticAttentionIOManager as Manager
from task_prompts import ANSWER_TOKENS
from task_runners import Reply

from ane_llama.model.interface import BODY, MASKED
from ane_llama.model.rope import rope_tables
from ane_llama.runtime.model import load
from ane_llama.runtime.session import Step


class Settings(NamedTuple):
    ngram_size: int
    window_size: int
    n_verifications: int
    reads_prompt: bool  # whether its n-grams start as the prompt's


class Lookahead:
    def __init__(self, path: Path):
        model = load(path)
        self._engine, self._signature = model.session.engine, model.signature
        self._calls = 0

    def _manager(self, slots: int) -> Manager:
        signature = self._signature
        _, kv_heads, _, head_dim = signature.cache_shape(1)
        shapes = ModelArgs(
            dim=kv_heads * head_dim,
            n_heads=kv_heads,
            n_layers=len(signature.interface.states),
            attention_type="static_mha",
            generate_full_logits=True,
        )
        manager = Manager(shapes, signature.seq_length, slots, style="smart_mask", mask_val=MASKED)
        (group,) = signature.interface.groups.values()
        manager.freqs_cos, manager.freqs_sin = rope_tables(group.rope, range(2 * slots))
        return manager

    def _network(self, tokens: torch.Tensor, given: dict[str, Any]) -> tuple[torch.Tensor, dict]:
        self._calls += 1
        keys, values = given["in_cache_state"]
        (mask,) = given["masks"].values()
        tables = {role: given[f"freqs_{role}_override"] for role in ("cos", "sin")}
        by_name = {"tokens": tokens, "mask": mask[0], **tables}
        for state, layer in zip(self._signature.interface.states, keys, strict=True):
            by_name |= zip(state.inputs, (keys[layer], values[layer]), strict=True)
        inputs = [by_name[tensor.name] for tensor in self._signature.interface.step.inputs]
        step = Step(self._engine, self._engine.run(BODY, inputs), tokens.shape[1])
        added = [dict(zip(keys, step.new_kv[plane::2], strict=True)) for plane in (0, 1)]
        return step.logits()[None], {"out_cache_state": added}

    def reply(self, ours: Reply, settings: Settings) -> Reply:
        """To the same prompt. It is credited with the same reuse of the cache."""
        prompt, rows = ours.prompt, self._signature.seq_length
        # Its calls do not depend on the cache's size, and a small one is quicker to run.
        slots = min(len(prompt) + ANSWER_TOKENS + rows, self._signature.cache_size)
        manager, stop_ids = self._manager(slots), list(self._signature.stop_ids)
        first = int(manager.prefill(self._network, prompt)[0, -1].argmax())

        *sizes, reads_prompt = settings
        ngrams = defaultdict(lambda: Manager.NGramCache(settings.n_verifications))
        for start in range(len(prompt) - settings.ngram_size + 1 if reads_prompt else 0):
            ngrams[prompt[start]].add(prompt[start + 1 : start + settings.ngram_size])
        self._calls = 0
        steps = ours.tokens - 1
        ids = manager.lookahead_decode(self._network, first, steps, *sizes, stop_ids, ngrams)
        prefill_calls = -(-(len(prompt) - ours.reused) // rows)
        return Reply("", prompt, ids, len(ids), ours.reused, prefill_calls, self._calls)
