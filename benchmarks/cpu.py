"""The XNNPACK build beside llama.cpp Q4_0, 2 threads: python benchmarks/cpu.py"""

import sys
import time
from pathlib import Path

import llama_cpp
import llama_cpp_peer
import numpy as np
from harness import shaped, table
from speculation import answers, decoded, loops

from ane_llama.runtime.model import from_file

FLAGS = "--backend xnnpack --max_splits 1"


def decoding_file(rows: int = 5) -> Path:
    return shaped("135M-Instruct", f"{FLAGS} --seq_length {rows} --max_seq_length 192")


def peer_decode(peer: llama_cpp.Llama, prompt: list[int], steps: int) -> float:
    peer.reset()
    peer.eval(prompt)
    start = time.perf_counter()
    for _ in range(steps):
        peer.eval(
            [
                int(
                    np.ctypeslib.as_array(
                        llama_cpp.llama_get_logits(peer.ctx), (peer.n_vocab(),)
                    ).argmax()
                )
            ]
        )
    return time.perf_counter() - start


def best_rate(reset, work) -> float:
    times = []
    for _ in range(3):
        reset()
        start = time.perf_counter()
        work(list(range(100, 612)))
        times.append(time.perf_counter() - start)
    return 512 / min(times)


if __name__ == "__main__":
    peer, _ = llama_cpp_peer.load("135M-Instruct", "Q4_0", importance=False)
    # Each shape is a file of its own. Both caches are as small as their task allows.
    path = decoding_file()
    tokens, calls, our_seconds, peer_seconds = 0, 0, 0.0, 0.0
    for result in answers(path, 0):
        if not loops(result.token_ids):
            tokens, calls = tokens + decoded(result), calls + result.decode_calls
            our_seconds += result.decode_seconds
            peer_seconds += peer_decode(peer, result.prompt_token_ids, decoded(result))
    print(f"{tokens / calls:.2f} tokens per call", file=sys.stderr)
    rates = [("Decode", tokens / our_seconds, tokens / peer_seconds)]

    path = shaped("135M-Instruct", f"{FLAGS} --seq_length 128 --max_seq_length 512")
    session = from_file(path).session
    ours = best_rate(session.manager.reset, lambda ids: list(session.feed(ids)))
    rates.append(("Prefill of 512", ours, best_rate(peer.reset, peer.eval)))
    table(
        "Tokens/s | Ours | llama.cpp | Ratio",
        [[n, f"{a:.0f}", f"{b:.0f}", f"{a / b:.2f}"] for n, a, b in rates],
    )
