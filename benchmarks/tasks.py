"""Whole tasks from one file, beside ExecuTorch's lookahead decoding and llama.cpp.

make native-tests; python benchmarks/tasks.py question.jsonl bytes|time [--model M] [--tuning]

The peers' settings below are the best ones on the tuning prompts. `--tuning` tries them all again.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean

import llama_cpp_files
from harness import shaped, table
from lookahead_peer import Lookahead, Settings
from task_prompts import Turns, loops, tasks
from task_runners import CoreMlMeter, Ours, OursInCoreMlBytes, Reply, llama_cpp

from ane_llama.pte.limits import SEQ_LENGTH

ALL_TASKS = "All tasks"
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
        if arguments.task and task not in arguments.task:
            continue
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


def report_bytes(arguments: argparse.Namespace) -> None:
    """In Core ML's default shapes. XNNPACK runs the calls, since the emulator is slow."""
    shapes = f"--seq_length {SEQ_LENGTH} --prefill_length {SEQ_LENGTH}"
    path = arguments.file or shaped(arguments.model, f"--backend xnnpack {shapes}")
    meter, lookahead = CoreMlMeter(path), Lookahead(path)
    tried = LOOKAHEAD if arguments.tuning else LOOKAHEAD[: arguments.lookaheads]
    small = arguments.draft_model
    helped = [OursInCoreMlBytes(meter, path, small)] if small else []

    def peers(turns: Turns, ours: Reply) -> Replies:
        replies = [runner.last_reply(turns) for runner in helped]
        for settings in tried:
            reply = lookahead.reply(ours, settings)
            calls = reply.prefill_calls + reply.decode_calls
            replies.append(replace(reply, bytes_read=calls * (meter.body_bytes + meter.head_bytes)))
        return replies

    def scaled(reply: Reply, tokens: int) -> list[float]:
        """Its decode calls and its bytes, for a text of that length."""
        share = reply.share_for(tokens)
        decoding = reply.decode_calls / (reply.prefill_calls + reply.decode_calls)
        return [reply.decode_calls * share, reply.bytes_read * (1 + decoding * (share - 1))]

    def figures(replies: Replies) -> list[float]:
        ours = replies[0]
        each = (figure for reply in replies for figure in scaled(reply, ours.tokens))
        return [ours.tokens, ours.tokens - 1, ours.prefill_calls, *each]

    def cells(tokens, decoded, prefill_calls, *each) -> list[str]:
        row = [f"{tokens:.0f}", f"{prefill_calls:.1f}"]
        for calls, read in zip(each[::2], each[1::2], strict=True):
            row += [f"{calls:.1f}", f"{decoded / calls:.2f}", f"{read / tokens / 1e6:.1f}"]
        return row

    names = ["Ours", *["With the draft model"] * len(helped), *map(tuple, tried)]
    columns = (f"{name}: decode calls | Tokens per call | MB per token" for name in names)
    found = by_task(arguments, OursInCoreMlBytes(meter, path), peers)
    report(" | ".join(["Tokens", "Prefill calls", *columns]), found, figures, cells)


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
        ours = Ours(path, arguments.draft_model)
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
    parser.add_argument("--draft_model", type=Path, help="a small model's file, in the same shapes")
    parser.add_argument("--lookaheads", type=int, default=2, help="how many of its settings")
    parser.add_argument("--task", action="append", help="only this one; may be repeated")
    parser.add_argument("--tuning", action="store_true")
    given = parser.parse_args()
    (report_bytes if given.measure == "bytes" else report_time)(given)
