"""The stage `device`: Core ML computes what the emulator does, and on the Neural Engine."""

from collections import Counter

from ane_llama.analysis.stages.long_run import run_past_a_move
from ane_llama.analysis.stages.other_shapes import has_other_shapes, last_logits
from ane_llama.analysis.stages.outcome import Failed, Skipped, compare
from ane_llama.analysis.stages.subject import FEW_TEXTS, Subject
from ane_llama.coreml.placement import NEURAL_ENGINE_UNITS, placement
from ane_llama.coreml.program import read_programs
from ane_llama.errors import AneLlamaError
from ane_llama.runtime.engines import INSPECT_ADVICE, ExecuTorchEngine, coreml_problem

_DEVICE_KL = 0.02  # a device also flushes subnormals and approximates activations
_FIX = (
    "Export with `compute_units=cpu_only` to see whether the Neural Engine is the cause, "
    "and report it."
)


def device(subject: Subject) -> str:
    problem = coreml_problem()
    if problem:
        raise Skipped(f"{problem}, so nothing ran on an Apple device.")
    try:
        engine = ExecuTorchEngine(subject.path, subject.signature)
        if engine.compile_failed:
            fallback = "Core ML could not compile for the Neural Engine, and uses the CPU."
            raise Failed(f"{fallback} {INSPECT_ADVICE}")
        where = _check_placement(subject)
        logits = subject.logits_on(engine, FEW_TEXTS)
        run = run_past_a_move(engine, subject.long_text)
        is_wide = has_other_shapes(subject.signature)
        wide = last_logits(engine, subject.long_text, all_shapes=True) if is_wide else None
    except AneLlamaError as error:
        raise Failed(str(error)) from error
    short = compare(logits, subject.emulated_logits, "the emulator", _DEVICE_KL, _FIX)
    emulated = subject.emulated_long_logits
    long = compare([run.logits], [emulated], "it through eviction", _DEVICE_KL, _FIX)
    findings = [short, long]
    if wide is not None:
        emulated = subject.emulated_wide_logits
        findings.append(compare([wide], [emulated], "it for a prompt's steps", _DEVICE_KL, _FIX))
    return "; ".join([*findings, where])


def _check_placement(subject: Subject) -> str:
    signature = subject.signature
    if signature.compute_units not in NEURAL_ENGINE_UNITS or signature.dtype != "fp16":
        return f"a file for {signature.summary()['target']} does not use the Neural Engine"
    total = 0
    for program in read_programs(subject.path):
        for index, placed in enumerate(placement(program)):
            piece = f"piece {index} of {program.method}"
            has_products = any(op.is_product for op in program.pieces[index].ops)
            if has_products and not placed.products:
                raise Failed(f"Core ML's plan does not place {piece}. {INSPECT_ADVICE}")
            if placed.misplaced:
                devices = " and ".join(Counter(placed.misplaced))
                raise Failed(
                    f"{piece} asks for the Neural Engine, and {len(placed.misplaced)} of its "
                    f"{len(placed.products)} matrix products run on the {devices}. "
                    f"{INSPECT_ADVICE}"
                )
            total += len(placed.products)
    return f"all {total} matrix products are on the Neural Engine"
