"""The stage `checkpoint`: the file was made from it, and we read it as transformers does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ane_llama.analysis.stages.in_transformers import NotLoaded, libraries_for, their_logits
from ane_llama.analysis.stages.outcome import EXACT_KL, Failed, Skipped, compare
from ane_llama.analysis.stages.subject import Subject
from ane_llama.checkpoints import Checkpoint, fingerprint

_FIX = "Give `checkpoint` and `params` the files that the .pte was exported from, or export again."
_SAME_WEIGHTS = 0.02  # fingerprints are this near, whatever the format and dtype
_Q_AND_K = [1, 2]  # their places in a fingerprint


def checkpoint(subject: Subject) -> str:
    source, signature = subject.source, subject.signature
    if source.fault:
        raise Failed(source.fault)
    difference = source.config.difference(signature.config)
    if difference:
        raise Failed(f"the checkpoint differs from the .pte: {difference}. {_FIX}")
    if not isinstance(source, Checkpoint):
        _check_fingerprint(source.fingerprint, signature.fingerprint)
        raise Skipped(
            "the weights folder and the .pte were made from the same checkpoint. "
            "To check how that was read, give it as `checkpoint`."
        )

    found = fingerprint(source)
    if source.adapter:  # which may change the weights very little
        base = fingerprint(replace(source, adapter=None))
        merged_distance = _distances(found, signature.fingerprint).max()
        if _distances(base, signature.fingerprint).max() < merged_distance / 2:
            without = f"without {source.adapter.folder}"
            raise Failed(f"the .pte was made from the base alone, {without}. {_FIX}")
    _check_fingerprint(found, signature.fingerprint)
    return _compare_with_transformers(subject, source)


def _distances(found: Sequence[float], recorded: Sequence[float]) -> np.ndarray:
    return np.abs(np.subtract(found, recorded))


def _check_fingerprint(found: Sequence[float], recorded: Sequence[float]) -> None:
    distances = _distances(found, recorded)
    if distances.max() <= _SAME_WEIGHTS:
        return
    cause = "a different checkpoint"
    if np.delete(distances, _Q_AND_K).max() <= _SAME_WEIGHTS:
        cause = "Q and K in another row order (use_hf_rope)"
    figures = f"fingerprints differ by {distances.max():.2f}"
    raise Failed(f"the .pte was made from {cause}: {figures}. {_FIX}")


def _compare_with_transformers(subject: Subject, source: Checkpoint) -> str:
    peer = " and ".join(libraries_for(source))
    try:
        expected = their_logits(source, subject.texts)
    except NotLoaded as reason:
        raise Skipped(
            f"the .pte was made from these weights, but they were not compared with {peer}: "
            f"{reason}"
        ) from reason
    fix = "Please report this with the config.json."
    return compare(subject.source_logits, expected, peer, EXACT_KL, fix)
