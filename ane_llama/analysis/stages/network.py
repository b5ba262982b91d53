"""The stages that follow the network: static, then with the file's weights, then as it ships."""

import math

import torch

from ane_llama.analysis.stages.long_run import LongRun, run_past_a_move
from ane_llama.analysis.stages.other_shapes import has_other_shapes, last_logits
from ane_llama.analysis.stages.outcome import EXACT_KL, REPORT, Failed, compare
from ane_llama.analysis.stages.plain_runner import PlainRunner, visible
from ane_llama.analysis.stages.subject import FEW_TEXTS, Subject
from ane_llama.checkpoints import Checkpoint
from ane_llama.model.reference import Reference, final_states, reference_logits
from ane_llama.pte.signature import Signature
from ane_llama.quantization.quality import FP16_ADVICE, FP16_KL, FP16_UPSETS, POOR_KL, advice
from ane_llama.runtime.engines import EagerEngine, EmulatorEngine, Engine, ExecuTorchEngine
from ane_llama.runtime.session import Session

_OTHER_WEIGHTS = (
    "The .pte holds other weights, or damaged ones. Give the `checkpoint` and `adapter` that it "
    "was exported from, or export it again."
)
_STATIC_ROWS, _STATIC_SLOTS, _STATIC_TOKENS = 7, 12, 40  # so that the ring wraps inside steps
_SKIPPED = 8  # as in export's measure, tokens with next to no context are left out

# Our texts are like those of the recorded KL, but not the same. Fewer tokens stray further.
_RECORD_MARGIN, _STEADY_TOKENS = 2, 256
_ROUNDED_CONSTANTS_KL = 0.001  # a file holds its scales, gains and biases in fp16
# XNNPACK rounds each linear's input to 8 bits. Calibration's rotation removes the outliers there.
_ROUNDED_INPUTS_KL, _ROUNDED_ROTATED_INPUTS_KL = 0.1, 0.03
_LONG_TEXT_MARGIN = 2  # one stretch of one text, with more context than the record had
_SINGLE_TOKENS_MARGIN = 3  # the other limits are for a mean over hundreds
_SINKS_ERROR = 0.01  # many times fp16's rounding


def static_graph(subject: Subject) -> str:
    """The static network against the reference, on a cache that wraps several times."""
    weights, shipped = subject.weights, subject.signature
    signature = Signature.of(
        weights.config,
        min(shipped.seq_length, _STATIC_ROWS),
        min(shipped.cache_size, _STATIC_SLOTS),
        max_seq_length=_STATIC_TOKENS,
        dtype="fp32",
        backend="eager",
    )
    session = Session(EagerEngine(weights, signature))
    ids, steps = subject.long_text[:_STATIC_TOKENS], []
    for step in session.feed(ids):
        steps.append(step.logits())
        if session.manager.sink_shift:  # which no mask can express
            break
    ours = torch.cat(steps)
    masks = visible(signature.interface, len(ours), signature.cache_size, session.manager.n_sinks)
    expected = reference_logits(weights, ids[: len(ours)], masks)
    return compare([ours], [expected], "the reference network, with eviction", EXACT_KL, REPORT)


def quantized_weights(subject: Subject) -> str:
    """The file's weights, computed in fp32, against the source."""
    signature = subject.signature
    engine: Engine
    if signature.backend == "coreml":
        engine = EmulatorEngine(subject.path, signature, exact=True)
    else:
        engine = ExecuTorchEngine(subject.path, signature)
    subject.stored_logits = subject.logits_on(engine)

    skipped = min(len(subject.texts[0]) // 2, _SKIPPED)
    ours = [logits[skipped:] for logits in subject.stored_logits]
    expected = [logits[skipped:] for logits in subject.source_logits]
    limit, fix = _weights_limit(subject, sum(map(len, ours))), _OTHER_WEIGHTS
    if limit > POOR_KL:  # a file can be as good as it records, and still too poor
        limit, fix = POOR_KL, advice(signature.quantization)
    figures = compare(ours, expected, _source_name(subject), limit, fix)
    if signature.quality is None:
        return figures
    figures += f"; against the float model, the export measured {signature.quality}"
    if signature.quality.kl > POOR_KL:
        raise Failed(f"{figures}, over the limit of {POOR_KL}. {advice(signature.quantization)}")
    return figures


def lowered_program(subject: Subject) -> str:
    """The file as it ships: in its own dtype, and through eviction."""
    signature = subject.signature
    engine: Engine
    findings = []
    if signature.backend == "coreml":
        engine = EmulatorEngine(subject.path, signature)
        ours = subject.emulated_logits = subject.logits_on(engine, FEW_TEXTS)
        expected = subject.stored_logits[FEW_TEXTS]
        against = "the same weights in fp32, on the emulator"
        findings.append(compare(ours, expected, against, FP16_KL, FP16_ADVICE, FP16_UPSETS))
        if signature.fp16_loss:
            measured = f"on a longer text, the export measured {signature.fp16_loss}"
            raise Failed(f"{measured}. {FP16_ADVICE}")
    else:
        engine = ExecuTorchEngine(subject.path, signature)

    run = run_past_a_move(engine, subject.long_text)
    subject.emulated_long_logits = run.logits
    cache = f"its {run.cache_size} slots"
    if run.cache_size < signature.cache_size:
        cache = f"only {run.cache_size} of its {signature.cache_size} slots"
    findings.append(f"evicting from {cache}, {_against_source(subject, run)}")
    if run.plain:
        findings.append(_against_plain_runner(signature, run, run.plain))
    if has_other_shapes(signature):
        findings.append(_against_one_shape(subject, engine))
    return "; ".join(findings)


def _against_one_shape(subject: Subject, engine: Engine) -> str:
    ours = subject.emulated_wide_logits = last_logits(engine, subject.long_text, all_shapes=True)
    expected = last_logits(engine, subject.long_text, all_shapes=False)
    against = "itself in one shape, for a prompt's steps"
    return compare([ours], [expected], against, _rounding_limit(subject.signature), REPORT)


def _against_source(subject: Subject, run: LongRun) -> str:
    """Up to the sinks' move, a mask states the rule for the reference network."""
    positions = list(run.unmoved)
    length = positions[-1] + 1
    masks = visible(subject.signature.interface, length, run.cache_size, run.n_sinks)
    weights = subject.weights
    # Logits for every token of so long a text could take gigabytes.
    states = final_states(weights, torch.tensor([run.ids[:length]]), masks)[0, positions]
    expected = Reference(weights.config, weights.residual_scale).logits(weights.head, states)
    ours = torch.stack(list(run.unmoved.values()))
    limit = _LONG_TEXT_MARGIN * _weights_limit(subject, len(positions))
    fix = "The file diverges on a long text. Export with a smaller `cache_size`, and report this."
    return compare([ours], [expected], _source_name(subject), limit, fix)


def _against_plain_runner(signature: Signature, run: LongRun, plain: PlainRunner) -> str:
    """Both sides have the file's weights, so quantization hides no small fault."""
    # A model minds little where its sinks are, so its logits alone would hide a wrong rotation.
    if not run.sinks_error <= _SINKS_ERROR:
        raise Failed(f"after their move, the sinks' keys are {run.sinks_error:.0%} off. {REPORT}")

    # It takes a step for each token, so it is given one before the move and the first after.
    ours, expected, against = [], [], "a plain runner"
    if run.before and run.before.position >= run.cache_size:
        ours.append(run.unmoved[run.before.position])
        expected.append(plain.logits(run.before.tensors, run.before.position, 0))
    if run.after:
        ours.append(run.moved[run.after.position])
        expected.append(plain.logits(run.after.tensors, run.after.position, run.sink_shift))
        against += ", past a move of the sinks"
    limit = _rounding_limit(signature)
    return compare([torch.stack(ours)], [torch.stack(expected)], against, limit, REPORT)


def _rounding_limit(signature: Signature) -> float:
    """The most KL over a few tokens between two ways to compute the file."""
    rounding = FP16_KL if signature.dtype == "fp16" else EXACT_KL
    return _SINGLE_TOKENS_MARGIN * (rounding + _rounded_inputs_kl(signature))


def _source_name(subject: Subject) -> str:
    return "the float model" if isinstance(subject.source, Checkpoint) else "the weights folder"


def _weights_limit(subject: Subject, tokens: int) -> float:
    """The most KL between the file and its source, over this many tokens."""
    signature = subject.signature
    limit = FP16_KL
    if signature.quality and isinstance(subject.source, Checkpoint):
        margin = _RECORD_MARGIN * math.sqrt(max(_STEADY_TOKENS / tokens, 1))
        limit = margin * signature.quality.kl + _ROUNDED_CONSTANTS_KL
    return limit + _rounded_inputs_kl(signature)


def _rounded_inputs_kl(signature: Signature) -> float:
    made = signature.quantization
    if signature.backend != "xnnpack" or not made.linears:
        return 0
    return _ROUNDED_ROTATED_INPUTS_KL if made.rounding == "calibrated" else _ROUNDED_INPUTS_KL
