"""Whole tasks from one file, beside ExecuTorch's lookahead decoding and llama.cpp.

make native; python benchmarks/tasks.py question.jsonl bytes|time [--model M] [--tuning]

The peers' settings below are the best ones on the tuning prompts. `--tuning` tries them all again.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import llama_cpp_files
from harness import shaped, table
from lookahead_peer import Lookahead, Settings
from task_prompts import Turns, loops, tasks
from task_runners import Ours, Reply, llama_cpp

from ane_llama.pte.container import read_contents
from ane_llama.pte.limits import SEQ_LENGTH
from ane_llama.pte.signature import Signature

ALL_TASKS = "All tasks"
FP16_BYTES = 2
# The best comes first in each list.
LOOKAHEAD = [
    Settings(3, 8, 8, reads_prompt=True),
    Settings(5, 4, 4, reads_prompt=False),  # ExecuTorch's example
    Settings(5, 4, 4, reads_prompt=True),
    Settings(4, 5, 5, reads_prompt=True),
    Settings(5, 2, 6, reads_prompt=True),
    Settings(9, 1, 3, reads_prompt=True),
]
PLAIN = ["-fa on", "-fa off"]
_SIMPLE = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
_MOD = "--spec-type ngram-mod --spec-ngram-mod-n-match {} --spec-ngram-mod-n-max {}"
SPECULATING = [
    _SIMPLE.format(3, 3),
    _SIMPLE.format(2, 3),
    _SIMPLE.format(3, 7),
    _SIMPLE.format(4, 15),
    _MOD.format(3, 7) + " --spec-ngram-mod-n-min 1",
    "--spec-type ngram-cache",
]

# Ours, and then each peer's, to one prompt.
Replies = list[Reply]


def by_task(
    arguments: argparse.Namespace, ours: Ours, peers: Callable[[Turns, Reply], Replies]
) -> Iterator[tuple[str, list[Replies]]]:
    """Runners take turns, so that all meet the same noise. Prompts that loop in any are skipped."""
    for task, prompts in tasks(arguments.questions, arguments.tuning).items():
        kept = []
        for turns in prompts:
            our_reply = ours.last_reply(turns)
            if loops(our_reply.ids):
                continue
            replies = [our_reply, *peers(turns, our_reply)]
            if not any(loops(reply.ids) for reply in replies):
                kept.append(replies)
            if len(kept) == arguments.prompts:
                break
        if kept:
            yield task, kept


def report(
    header: str,
    found: Iterator[tuple[str, list[Replies]]],
    figures: Callable[[Replies], list[float]],
    cells: Callable[..., list[str]],
) -> None:
    """Means for a prompt of each task, and their sums: one of each task."""
    means = {}
    for task, kept in found:
        means[f"{task} ({len(kept)})"] = list(map(mean, zip(*map(figures, kept), strict=True)))
    means[ALL_TASKS] = list(map(sum, zip(*means.values(), strict=True)))
    table(f"Task (prompts) | {header}", [[task, *cells(*row)] for task, row in means.items()])


def core_ml_bytes(signature: Signature) -> tuple[int, int]:
    """What the body and the head read in a Core ML file of these shapes."""
    states = [tensor for tensor in signature.interface.step.inputs if tensor.role == "state"]
    cache = FP16_BYTES * sum(math.prod(tensor.shape) for tensor in states)
    return signature.weight_bytes.body + cache, signature.weight_bytes.head


def report_bytes(arguments: argparse.Namespace) -> None:
    """In Core ML's default shapes. XNNPACK runs the calls, since the emulator is slow."""
    shapes = f"--seq_length {SEQ_LENGTH} --prefill_length {SEQ_LENGTH}"
    path = arguments.file or shaped(arguments.model, f"--backend xnnpack {shapes}")
    body, head = core_ml_bytes(read_contents(path).signature)
    lookahead, tried = Lookahead(path), LOOKAHEAD if arguments.tuning else LOOKAHEAD[:1]

    def figures(replies: Replies) -> list[float]:
        ours, *peers = replies
        own = [ours.tokens, ours.tokens - 1, ours.prefill_calls, ours.decode_calls]
        own.append(body * (ours.prefill_calls + ours.decode_calls) + head * (1 + ours.decode_calls))
        return own + [p.prefill_calls + p.decode_calls * p.share_for(ours.tokens) for p in peers]

    def cells(tokens, decoded, prefill_calls, decode_calls, read, *peer_calls) -> list[str]:
        row = [f"{tokens:.0f}", f"{prefill_calls:.1f} + {decode_calls:.1f}"]
        row += [f"{decoded / decode_calls:.2f}", f"{read / tokens / 1e6:.0f}"]
        for calls in peer_calls:
            row += [f"{calls:.1f}", f"{read / (calls * (body + head)):.2f}"]
        return row

    def peers(_: Turns, ours: Reply) -> Replies:
        return [lookahead.reply(ours, settings) for settings in tried]

    header = "Tokens | Calls | Tokens per decode call | MB per token"
    header += "".join(f" | Calls of lookahead {tuple(each)} | Bytes against it" for each in tried)
    report(header, by_task(arguments, Ours(path), peers), figures, cells)


def _peer_flags(arguments: argparse.Namespace) -> Sequence[str]:
    if arguments.tuning:
        return [*PLAIN, *(f"{PLAIN[0]} {flags}" for flags in SPECULATING)]
    return [PLAIN[0], f"{PLAIN[0]} {SPECULATING[0]}"]


def report_time(arguments: argparse.Namespace) -> None:
    path = arguments.file or shaped(arguments.model, "--backend xnnpack")
    gguf = llama_cpp_files.quantized(arguments.model, "Q4_0", importance=False)
    tried = _peer_flags(arguments)

    def figures(replies: Replies) -> list[float]:
        ours, plain, *_ = replies
        totals = [r.prefill_seconds + r.decode_seconds * r.share_for(ours.tokens) for r in replies]
        counts = [ours.tokens, ours.prefill_calls, ours.decode_calls, ours.bytes_read]
        return [*counts, ours.prefill_seconds, plain.prefill_seconds, *totals]

    def cells(tokens, prefill_calls, decode_calls, read, first, peer_first, total, *peer_totals):
        row = [f"{prefill_calls:.1f} + {decode_calls:.1f}", f"{read / tokens / 1e6:.0f}"]
        row += [f"{seconds:.2f}" for seconds in (first, peer_first, total, *peer_totals)]
        return [*row, f"{total / min(peer_totals):.2f}"]

    header = "Calls | MB per token | First token, s | llama.cpp's | Total, s"
    header += "".join(f" | With {flags}" for flags in tried) + " | Against the best"
    with ExitStack() as running:
        servers = [running.enter_context(llama_cpp(gguf, flags, path)) for flags in tried]
        ours = Ours(path)
        for runner in (ours, *servers):
            runner.last_reply(["Say hello."])  # so that no first call's set-up is timed
        found = by_task(arguments, ours, lambda turns, _: [s.last_reply(turns) for s in servers])
        report(header, found, figures, cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("measure", choices=("bytes", "time"))
    parser.add_argument("--model", default="135M-Instruct")
    parser.add_argument("--file", type=Path, help="our export of it, in place of the default one")
    parser.add_argument("--prompts", type=int, default=5, help="for each task, at most")
    parser.add_argument("--tuning", action="store_true")
    given = parser.parse_args()
    (report_bytes if given.measure == "bytes" else report_time)(given)
