"""KeyDiff against sinks, simulated in transformers: python benchmarks/eviction.py wiki.test.raw

KeyDiff (Park et al., 2025) keeps, in each head, the keys that are least like that head's mean key.
"""

import sys
from itertools import islice
from pathlib import Path

import torch
import transformers
from harness import hub, table

from ane_llama.analysis.recall import plant
from ane_llama.checkpoints import open_tokenizer
from ane_llama.tokenizers.text import windows

MODEL, TOKENS, TEXTS, ROWS, SINKS = hub("360M-Instruct"), 1024, 2, 32, 4


def step(model, ids: list[int], start: int, past: list) -> tuple[torch.Tensor, list]:
    cache = transformers.DynamicCache()
    for index, (keys, values) in enumerate(past):
        cache.update(keys, values, index)
    positions = torch.arange(start, start + len(ids))[None]
    logits = model(torch.tensor([ids]), position_ids=positions, past_key_values=cache).logits[0]
    return logits, [(layer.keys, layer.values) for layer in cache.layers]


def evict(keys: torch.Tensor, values: torch.Tensor, size: int, recent: int) -> list[torch.Tensor]:
    """The sinks and the `recent` last tokens always stay."""
    scores = -torch.cosine_similarity(keys, torch.nn.functional.normalize(keys, dim=3).mean(2, keepdim=True), 3)
    scores[..., :SINKS] = scores[..., -recent:] = torch.inf
    kept = scores.topk(min(size, keys.shape[2])).indices.sort().values[..., None].expand(-1, -1, -1, keys.shape[3])
    return [keys.gather(2, kept), values.gather(2, kept)]


def measure(model, quiz, size: int, recent: int) -> torch.Tensor:
    """The mean loss on the second half of the text, and the share of the facts recalled."""
    past, logits, ids = [], [], quiz.ids
    for start in range(0, len(ids), ROWS):
        found, past = step(model, ids[start : start + ROWS], start, past)
        past = [evict(*layer, size, recent) for layer in past]
        logits.append(found)
    loss = torch.nn.functional.cross_entropy(torch.cat(logits)[TOKENS // 2 : -1], torch.tensor(ids[TOKENS // 2 + 1 :]))
    right = [
        step(model, cue + answer[:-1], len(ids), past)[0][-len(answer) :].argmax(1).tolist() == answer
        for cue, answer in quiz.questions
    ]
    return torch.tensor([loss, sum(right) / len(right)])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), open_tokenizer(MODEL)
    quizzes = [plant(ids, tokenizer) for ids in islice(windows(Path(sys.argv[1]), tokenizer, TOKENS), TEXTS)]
    cases = [("Full context", TOKENS, TOKENS)]
    for size in (256, 512):
        cases += [
            ("Sinks", size, size - SINKS),
            ("KeyDiff", size, ROWS),
            ("KeyDiff, half the slots recent", size, size // 2),
        ]
    rows = []
    for name, size, recent in cases:
        loss, share = torch.stack([measure(model, quiz, size, recent) for quiz in quizzes]).mean(0)
        rows.append([name, size, f"{loss.exp():.2f}", f"{share:.2f}"])
    table("Policy | cache_size | Perplexity | Recall", rows)
