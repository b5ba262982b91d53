"""KeyDiff against sinks, on three articles.

python benchmarks/eviction.py wiki.test.raw [MODEL...]
"""

import sys
from itertools import islice
from pathlib import Path

import torch
from harness import hub, table

from ane_llama.analysis.eager import from_checkpoint
from ane_llama.analysis.recall import Quiz, plant, recall
from ane_llama.analysis.sweep_rows import Case, measure
from ane_llama.checkpoints import open_checkpoint
from ane_llama.runtime.model import Model
from ane_llama.tokenizers.text import windows

TOKENS, ROWS, SINKS = 1024, 32, 4
CASES = [
    ("sinks", TOKENS),
    *((eviction, size) for size in (256, 512) for eviction in ("sinks", "keydiff")),
]


def loss_and_recall(model: Model, quiz: Quiz, eviction: str, size: int) -> torch.Tensor:
    session = model.resized(ROWS, size, SINKS, eviction).session
    row = measure(session, Case(size, SINKS, ROWS), quiz.ids, TOKENS // 2)
    return torch.tensor([torch.tensor(row.perplexity).log(), recall(session, quiz)])


if __name__ == "__main__":
    rows = []
    for name in sys.argv[2:] or ("360M-Instruct", "granite"):
        model = from_checkpoint(open_checkpoint(hub(name)))
        texts = islice(windows(Path(sys.argv[1]), model.tokenizer, TOKENS), 20, 61, 20)
        quizzes = [plant(ids, model.tokenizer) for ids in texts]
        for case in CASES:
            loss, share = torch.stack(
                [loss_and_recall(model, quiz, *case) for quiz in quizzes]
            ).mean(0)
            rows.append([name, *case, f"{loss.exp():.2f}", f"{share:.2f}"])
    table("Model | Eviction | cache_size | Perplexity | Recall", rows)
