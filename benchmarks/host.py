"""Host time per step at Llama 3.2 1B's shapes, on a free engine: python benchmarks/host.py"""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, pairwise

import torch
from harness import table

from ane_llama.config import Rope, Splitting
from ane_llama.model.interface import BODY, HEAD, CacheGroup, Interface, Method, State, TensorSpec
from ane_llama.pte.ngram_table import NgramTable, pack_ngram_table, with_scorer
from ane_llama.pte.signature import Signature
from ane_llama.runtime.drafting import Drafter
from ane_llama.runtime.generation import Generation, decode
from ane_llama.runtime.sampling import DecodingOptions, Sampler
from ane_llama.runtime.session import Session
from ane_llama.runtime.top_logits import top_logits

VOCAB, ROWS, CACHE, STEPS = 128256, 64, 960, 200
DIM, LAYERS, KV_HEADS, HEAD_DIM = 2048, 16, 8, 64
ROPE = Rope(tuple(5e5 ** (-2 * i / HEAD_DIM) for i in range(HEAD_DIM // 2)))
WIDTHS = [end - start for start, end in pairwise(Splitting().edges(VOCAB))]
LOGIT_SETS = 8  # taken in turn, so that the CPU's caches do not hold them


def interface() -> Interface:
    def cached(name: str, role: str, *shape: int) -> TensorSpec:
        return TensorSpec(name, shape, "fp16", role, "global")

    inputs = [
        TensorSpec("tokens", (1, ROWS), "int32", "tokens"),
        cached("cos", "cos", ROWS, HEAD_DIM),
        cached("sin", "sin", ROWS, HEAD_DIM),
        cached("mask", "mask", ROWS, CACHE + ROWS),
    ]
    hidden = TensorSpec("hidden", (1, ROWS, DIM), "fp16", "hidden")
    outputs, states = [hidden], []
    for layer in range(LAYERS):
        held, added = (f"k_{layer}", f"v_{layer}"), (f"k_new_{layer}", f"v_new_{layer}")
        inputs += [cached(name, "state", 1, KV_HEADS, CACHE, HEAD_DIM) for name in held]
        outputs += [cached(name, "state_rows", 1, KV_HEADS, ROWS, HEAD_DIM) for name in added]
        states.append(State("kv", "global", held, added, rotated=True))
    logits = [
        TensorSpec(f"logits_{part}", (1, ROWS, width), "fp16", "logits")
        for part, width in enumerate(WIDTHS)
    ]
    methods = {BODY: Method(tuple(inputs), tuple(outputs)), HEAD: Method((hidden,), tuple(logits))}
    return Interface(methods, {"global": CacheGroup(CACHE, ROPE)}, tuple(states))


def fake_logits(rows: int) -> torch.Tensor:
    """Shaped like a model's: a wide floor, and a few likely tokens, mostly common ones."""
    logits = 2 * torch.randn(rows, VOCAB)
    likely = (VOCAB ** torch.rand(rows, 12)).long() - 1
    return logits.scatter_(1, likely, 14 + 1.5 * torch.randn(rows, 12)).half()


class FreeEngine:
    name = "mock"

    def __init__(self) -> None:
        self.signature = Signature(
            interface=interface(),
            vocab_size=VOCAB,
            seq_length=ROWS,
            cache_size=CACHE,
            max_seq_length=CACHE + ROWS,
            dtype="fp16",
            backend="coreml",
        )
        self.body = [
            torch.randn(spec.shape).half() for spec in self.signature.interface.step.outputs
        ]
        self.heads = [
            [part.contiguous() for part in fake_logits(ROWS)[None].split(WIDTHS, 2)]
            for _ in range(LOGIT_SETS)
        ]
        self._heads = cycle(self.heads)
        self.called: list[float] = []

    def run(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if method == HEAD:
            return next(self._heads)
        self.called.append(time.perf_counter())
        return self.body


def ours(drafter: Drafter | None, engine: FreeEngine) -> float:
    engine.called.clear()
    result = Generation(engine.name, list(range(CACHE)))
    sampler = Sampler(DecodingOptions(seed=0, n_steps=2 * STEPS))
    list(decode(Session(engine), result, sampler, drafter, ()))
    decode_calls = engine.called[CACHE // ROWS :]
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(decode_calls))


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

    sizes = (LAYERS, 1, KV_HEADS, CACHE + ROWS, HEAD_DIM)
    manager = InputManager(*sizes, False, ROWS, minus_infinity=-30000.0, cache_size=CACHE)
    new_kv = torch.randn(manager.get_cache_shape(ROWS)).half()
    rows = cycle(fake_logits(LOGIT_SETS)[:, None])

    def step() -> None:
        manager.get_inputs_and_remaining_tokens([next_token(next(rows), 0.6, 0.9)])
        manager.update(1, new_kv, new_kv)

    return median_ms(step)


def packed_table() -> bytes:
    tokens = (VOCAB ** torch.rand(64, 256)).long() - 1
    ids = (VOCAB ** torch.rand(64, 256, 8)).long() - 1
    packed = pack_ngram_table(tokens, ids, torch.randn(ids.shape), torch.randn(VOCAB, 8), 10**6)
    return with_scorer(packed)


def warm_drafter(packed: bytes) -> Drafter:
    return Drafter(NgramTable.unpack(packed))


if __name__ == "__main__":
    torch.manual_seed(0)
    engine, packed = FreeEngine(), packed_table()
    rounds = [(example(), ours(None, engine), ours(warm_drafter(packed), engine)) for _ in range(5)]
    peer, plain, speculative = map(statistics.median, zip(*rounds, strict=True))
    row, sampler = fake_logits(1)[0].float(), Sampler(DecodingOptions(seed=0))
    top_ms = median_ms(lambda: top_logits([part[0] for part in engine.run(HEAD, [])], 8))
    rows = [
        ["ExecuTorch's example, plain decoding", f"{peer:.2f}", ""],
        ["Ours, plain decoding", f"{plain:.2f}", f"{plain / peer:.2f}x the example"],
        ["Ours, speculation", f"{speculative:.2f}", f"{speculative / peer:.2f}x the example"],
        ["Of that: top 8 of 64 rows", f"{top_ms:.2f}", ""],
        ["Of that: sampling one row", f"{median_ms(lambda: sampler(row)):.2f}", ""],
    ]
    table("Host work per step | ms | Ratio", rows)
