"""Host time per step at Llama 3.2 1B's shapes, on an engine that costs nothing: python benchmarks/host.py"""

import statistics
import time
from collections.abc import Callable
from itertools import cycle

import torch
from harness import table

from ane_llama.config import ModelConfig, Rope, Splitting
from ane_llama.pte.ngram_table import NgramTable, pack_ngram_table
from ane_llama.pte.signature import Signature
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.runtime.top_logits import top_logits

VOCAB, ROWS, CACHE, STEPS = 128256, 64, 960, 200
CONFIG = ModelConfig(
    2048, 8192, 16, 32, 8, 64, VOCAB, 1e-5, Rope(tuple(5e5 ** (-i / 32) for i in range(32)))
)


def fake_logits(rows: int) -> torch.Tensor:
    """Shaped like a model's: a wide floor, and a few likely tokens, mostly common ones."""
    logits = 2 * torch.randn(rows, VOCAB)
    likely = (VOCAB ** torch.rand(rows, 12)).long() - 1
    return logits.scatter_(1, likely, 14 + 1.5 * torch.randn(rows, 12)).half()


class FreeEngine:
    name = "mock"

    def __init__(self) -> None:
        widths = torch.tensor(Splitting().edges(VOCAB)).diff().tolist()
        self.signature = Signature(CONFIG, ROWS, CACHE, 1024, "fp16", "coreml", tuple(widths))
        new_kv = [
            torch.randn(self.signature.cache_shape(ROWS)).half() for _ in range(2 * CONFIG.n_layers)
        ]
        parts = (
            [part.contiguous() for part in fake_logits(ROWS)[None].split(widths, 2)]
            for _ in range(8)
        )
        self._outputs, self.called = cycle([[*logits, *new_kv] for logits in parts]), []

    def __call__(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        self.called.append(time.perf_counter())
        return next(self._outputs)


def ours(drafter: Drafter | None, engine: FreeEngine) -> float:
    engine.called.clear()
    result = Generation(engine.name, list(range(CACHE)))
    list(
        decode(
            Session(engine),
            result,
            Sampler(DecodingOptions(seed=0, n_steps=2 * STEPS)),
            drafter,
            (),
        )
    )
    return (
        1000
        * torch.tensor(engine.called[CACHE // ROWS :], dtype=torch.float64).diff().median().item()
    )


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def example() -> float:
    from executorch.examples.apple.coreml.llama.llama_transformer import InputManager
    from executorch.examples.models.llama.runner.generation import next_token

    manager = InputManager(
        16, 1, 8, 1024, 64, False, ROWS, minus_infinity=-30000.0, cache_size=CACHE
    )
    new_kv, rows = torch.randn(manager.get_cache_shape(ROWS)).half(), cycle(fake_logits(8)[:, None])

    def step() -> None:
        manager.get_inputs_and_remaining_tokens([next_token(next(rows), 0.6, 0.9)])
        manager.update(1, new_kv, new_kv)

    return median_ms(step)


def packed_table() -> bytes:
    tokens = (VOCAB ** torch.rand(64, 256)).long() - 1
    ids = (VOCAB ** torch.rand(64, 256, 8)).long() - 1
    return pack_ngram_table(tokens, ids, torch.randn(ids.shape), torch.randn(VOCAB, 8), 10**6)


def warm_drafter(packed: bytes) -> Drafter:
    return Drafter(NgramTable.unpack(packed))


if __name__ == "__main__":
    torch.manual_seed(0)
    engine, packed = FreeEngine(), packed_table()
    rounds = [(example(), ours(None, engine), ours(warm_drafter(packed), engine)) for _ in range(5)]
    peer, plain, speculative = map(statistics.median, zip(*rounds, strict=True))
    row, sampler = fake_logits(1)[0].float(), Sampler(DecodingOptions(seed=0))
    rows = [
        ["ExecuTorch's example, plain decoding", f"{peer:.2f}", ""],
        ["Ours, plain decoding", f"{plain:.2f}", f"{plain / peer:.2f}x the example"],
        [
            "Ours, 64-row speculation",
            f"{speculative:.2f}",
            f"{speculative / peer:.2f}x the example",
        ],
        [
            "Of that: top 8 of 64 rows",
            f"{median_ms(lambda: top_logits([part[0] for part in engine([])[:8]], 8)):.2f}",
            "",
        ],
        ["Of that: sampling one row", f"{median_ms(lambda: sampler(row)):.2f}", ""],
    ]
    table("Host work per step | ms | Ratio", rows)
