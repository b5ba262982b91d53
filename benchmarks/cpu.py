"""The XNNPACK build beside llama.cpp Q4_0, 2 threads: python benchmarks/cpu.py"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import llama_cpp
import llama_cpp_peer
import numpy as np
from harness import shaped, table
from speculation import answers, decoded, loops

from ane_llama.runtime.model import load

MODEL = "135M-Instruct"
FLAGS = "--backend xnnpack --max_splits 1"
PROMPT = list(range(100, 612))
REPEATS = 3


# Each shape is a file of its own, with a cache as small as its task allows.
def decoding_file(rows: int = 5) -> Path:
    return shaped(MODEL, f"{FLAGS} --seq_length {rows} --max_seq_length 192")


def prefill_file() -> Path:
    return shaped(MODEL, f"{FLAGS} --seq_length 128 --max_seq_length {len(PROMPT)}")


def peer_decode(peer: llama_cpp.Llama, prompt: list[int], steps: int) -> float:
    """Seconds of greedy decoding, without the prompt's."""
    peer.reset()
    peer.eval(prompt)
    start = time.perf_counter()
    for _ in range(steps):
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(peer.ctx), (peer.n_vocab(),))
        peer.eval([int(logits.argmax())])
    return time.perf_counter() - start


def decode_rates(peer: llama_cpp.Llama) -> tuple[float, float]:
    tokens = calls = 0
    our_seconds = peer_seconds = 0.0
    for result in answers(decoding_file(), 0):
        if loops(result.token_ids):
            continue
        tokens += decoded(result)
        calls += result.decode_calls
        our_seconds += result.decode_seconds
        peer_seconds += peer_decode(peer, result.prompt_token_ids, decoded(result))
    print(f"{tokens / calls:.2f} tokens per call", file=sys.stderr)
    return tokens / our_seconds, tokens / peer_seconds


def best_rate(reset: Callable[[], object], prefill: Callable[[list[int]], object]) -> float:
    times = []
    for _ in range(REPEATS):
        reset()
        start = time.perf_counter()
        prefill(PROMPT)
        times.append(time.perf_counter() - start)
    return len(PROMPT) / min(times)


def prefill_rates(peer: llama_cpp.Llama) -> tuple[float, float]:
    session = load(prefill_file()).session

    def prefill(ids: list[int]) -> None:
        """Like the peer's, it ends with the logits of the last token."""
        *_, last = session.feed(ids)
        last.logits(-1)

    return best_rate(session.manager.reset, prefill), best_rate(peer.reset, peer.eval)


def main() -> None:
    peer = llama_cpp_peer.load(llama_cpp_peer.quantized(MODEL, "Q4_0", importance=False))
    rates = {"Decode": decode_rates(peer), f"Prefill of {len(PROMPT)}": prefill_rates(peer)}
    rows = [
        [task, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]
        for task, (ours, theirs) in rates.items()
    ]
    table("Tokens/s | Ours | llama.cpp | Ratio", rows)


if __name__ == "__main__":
    main()
