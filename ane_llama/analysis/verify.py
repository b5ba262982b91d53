"""Follow a model from its checkpoint to the device, and name the first stage that loses it."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ane_llama.checkpoints import Checkpoint, fingerprint, open_tokenizer
from ane_llama.coreml.placement import off_neural_engine, placement
from ane_llama.coreml.program import read_program
from ane_llama.errors import AneLlamaError, NumericalError
from ane_llama.model.reference import Reference, embed, reference_logits
from ane_llama.model.scoring import Score, text_loss, wrong_qk_order
from ane_llama.model.weights import Weights
from ane_llama.progress import quiet_libraries
from ane_llama.pte.container import read_contents
from ane_llama.quantization.quality import FP16_ADVICE, FP16_KL, FP16_UPSETS, POOR_KL, advice
from ane_llama.quantization.samples import Samples, openings, sample
from ane_llama.quantization.store import Quantized, weights_of
from ane_llama.runtime.engines import (
    INSPECT_ADVICE,
    EagerEngine,
    EmulatorEngine,
    Engine,
    ExecuTorchEngine,
    coreml_problem,
)
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import unpack_tokenizer
from ane_llama.tokenizers.text import PASSAGE, tokenizer_difference

_EXACT_KL = 1e-4  # two float32 computations of one model
_DEVICE_KL = 0.02  # a device also flushes subnormals and approximates activations
_ROUNDED_INPUTS_KL = 0.1
_ARCHITECTURE = (
    "dim",
    "hidden_dim",
    "n_layers",
    "n_heads",
    "n_kv_heads",
    "head_dim",
    "vocab_size",
    "norm_eps",
)


@dataclass(frozen=True)
class Stage:
    name: str
    ok: bool
    detail: str


class _Lost(Exception):
    """A stage's failure: its figures, and the fix to try."""


def _compare(
    ours: Tensor, reference: Tensor, against: str, limit: float, fix: str, upsets: float = 1
) -> str:
    score = Score().add(ours, reference=reference)
    figures = f"KL {score.kl:.2g} to {against} (limit {limit:g}), top-1 agreement {score.top1:.0%}"
    if not score.kl <= limit or score.upsets > upsets:
        raise _Lost(f"{figures}. {fix}")
    return figures


def _in_transformers(checkpoint: Checkpoint) -> Any:
    from transformers import AutoModelForCausalLM

    with (
        tempfile.TemporaryDirectory() as base
    ):  # apart from any adapter, which transformers would load its own way
        for file in checkpoint.folder.absolute().iterdir():
            if not file.name.lower().startswith("adapter_"):
                Path(base, file.name).symlink_to(file)
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if checkpoint.adapter is None:
        return model
    from peft import PeftModel

    model.resize_token_embeddings(checkpoint.config.vocab_size, mean_resizing=False)
    return PeftModel.from_pretrained(model, checkpoint.adapter.folder, torch_device="cpu").eval()


class Verification:
    def __init__(
        self, path: Path, checkpoint: Checkpoint | Quantized, tokenizer: str | Path | None
    ):
        contents = read_contents(path)
        self._path, self._checkpoint, self._signature = path, checkpoint, contents.signature
        found = {
            "`tokenizer`": None if tokenizer is None else open_tokenizer(tokenizer),
            "the .pte": unpack_tokenizer(contents.tokenizer) if contents.tokenizer else None,
            "the checkpoint's folder": checkpoint.tokenizer,
        }
        self._tokenizers = {origin: tokenizer for origin, tokenizer in found.items() if tokenizer}
        self._tokenizer = next(iter(self._tokenizers.values()), None)

    def stages(self) -> Iterator[Stage]:
        """Run the stages in order, up to the first that fails."""
        checks = [
            self.tokenizer,
            self.checkpoint,
            self.static_graph,
            self.quantized_weights,
            self.lowered_program,
        ]
        if self._signature.backend == "coreml" and not coreml_problem():
            checks.append(self.device)
        for check in checks:
            try:
                with torch.no_grad():
                    stage = Stage(check.__name__, True, check())
            except (_Lost, NumericalError) as error:
                yield Stage(check.__name__, False, str(error))
                return
            yield stage

    @cached_property
    def _weights(self) -> Weights:
        return weights_of(self._checkpoint)

    @cached_property
    def _passage(self) -> list[int]:
        ids = self._tokenizer.encode_prompt(PASSAGE)[:160] if self._tokenizer else []
        return ids if max(ids, default=0) < self._checkpoint.config.vocab_size else []

    @cached_property
    def _samples(self) -> Samples:
        tokenizer = self._tokenizer if self._passage else None
        return sample(self._weights, openings(self._checkpoint.config, tokenizer, 4, 0), 48, 0)

    @cached_property
    def _texts(self) -> list[list[int]]:
        """The passage and the model's own samples, cut so that the file's cache evicts nothing."""
        texts = [self._passage, *self._samples.tokens.tolist()]
        return [text[: self._signature.cache_size + 1] for text in texts if text]

    @cached_property
    def _float(self) -> Tensor:
        return torch.cat([reference_logits(self._weights, text) for text in self._texts])

    @cached_property
    def _qk_advice(self) -> str | None:
        if isinstance(self._checkpoint, Quantized):
            return self._checkpoint.warning
        return wrong_qk_order(self._checkpoint, self._passage) if self._passage else None

    def _run(self, engine: Engine) -> Tensor:
        session = Session(engine)
        return torch.cat([session.logits_after(text, 0) for text in self._texts])

    def tokenizer(self) -> str:
        if self._tokenizer is None:
            return "not checked: there is none in the .pte or beside the checkpoint. Name one with `tokenizer`."
        origin, fix = (
            next(iter(self._tokenizers)),
            "Export and run with the model's own tokenizer (`tokenizer`).",
        )
        try:
            self._tokenizer.fit_to(self._signature.vocab_size)
        except AneLlamaError as error:
            raise _Lost(str(error)) from error
        for other, tokenizer in self._tokenizers.items():
            if difference := tokenizer_difference(self._tokenizer, tokenizer):
                raise _Lost(
                    f"the tokenizers from {origin} and from {other} differ: {difference}. {fix}"
                )
        if not self._passage or self._checkpoint.config.vocab_size != self._signature.vocab_size:
            return f"from {origin}; it fits the .pte"
        loss, chance = text_loss(self._weights, self._passage), math.log(self._tokenizer.vocab_size)
        own = Score()
        for text in self._samples.tokens:
            own.add(reference_logits(self._weights, text[:-1].tolist()), targets=text[1:])
        figures = f"perplexity {math.exp(loss):.1f} on a test passage, {own.perplexity:.1f} on the model's own text"
        # A trained model is sure of its own text. If plain English is noise to it, the ids are not its ids.
        if loss > 0.8 * chance and own.loss < 0.5 * chance and not self._qk_advice:
            raise _Lost(
                f"the model cannot read the ids of the tokenizer from {origin}: {figures}. {fix}"
            )
        return f"from {origin}; {figures}"

    def checkpoint(self) -> str:
        checkpoint, exported = self._checkpoint, self._signature.config
        fix = "Give `checkpoint` and `params` the files that the .pte was exported from, or export again."
        ours, theirs = asdict(checkpoint.config), asdict(exported)
        for key in _ARCHITECTURE:
            if not math.isclose(ours[key], theirs[key], rel_tol=1e-6):
                raise _Lost(
                    f"{key} is {ours[key]} in the checkpoint and {theirs[key]} in the .pte. {fix}"
                )
        ropes = [
            (*config.rope.frequencies, config.rope.amplitude)
            for config in (checkpoint.config, exported)
        ]
        if not np.allclose(ropes[0], ropes[1], rtol=1e-6, atol=0):
            raise _Lost(
                f"RoPE's slowest frequency is {ropes[0][-2]:.3g} in the checkpoint and {ropes[1][-2]:.3g} in the "
                f".pte. Check rope_theta, the scaling keys and `rope_scale_factor`. {fix}"
            )
        if checkpoint.config.layers_without_rope != exported.layers_without_rope:
            raise _Lost(f"other layers have RoPE in the checkpoint than in the .pte. {fix}")
        if self._qk_advice:
            raise _Lost(self._qk_advice)
        prints = (
            checkpoint.fingerprint if isinstance(checkpoint, Quantized) else fingerprint(checkpoint)
        )
        distance = np.abs(np.subtract(prints, self._signature.fingerprint))
        if (
            isinstance(checkpoint, Checkpoint) and checkpoint.adapter
        ):  # which may change the weights very little
            base = np.subtract(
                fingerprint(replace(checkpoint, adapter=None)), self._signature.fingerprint
            )
            if np.abs(base).max() < distance.max() / 2:
                raise _Lost(
                    f"the .pte was made from the base alone, without {checkpoint.adapter.folder}. {fix}"
                )
        if distance.max() > 0.02:
            only_qk = np.delete(distance, [1, 2]).max() <= 0.02
            cause = (
                "Q and K in another row order (use_hf_rope)"
                if only_qk
                else "a different checkpoint"
            )
            raise _Lost(
                f"the .pte was made from {cause}: fingerprints differ by {distance.max():.2f}. {fix}"
            )
        if isinstance(checkpoint, Quantized):
            return "the weights folder and the .pte were made from the same checkpoint, which is not compared here"
        libraries = ["transformers", "peft"] if checkpoint.adapter else ["transformers"]
        peer = " and ".join(libraries)
        if checkpoint.hf_folder is None or not all(map(find_spec, libraries)):
            why = "that is not installed" if checkpoint.hf_folder else "this is not its format"
            return f"the weights that the .pte was made from; not compared with {peer}: {why}"
        with quiet_libraries():
            model = _in_transformers(checkpoint)
            expected = torch.cat([model(torch.tensor([text])).logits[0] for text in self._texts])
        return _compare(
            self._float, expected, peer, _EXACT_KL, "Please report this with the config.json."
        )

    def static_graph(self) -> str:
        """The static network against the reference, on a cache small enough to wrap several times."""
        ids, cache_size, n_sinks = self._samples.tokens[:1, :40], 12, 2
        weights = self._weights.resident()
        query, key = torch.arange(ids.shape[1])[:, None], torch.arange(ids.shape[1])
        reference = Reference(
            weights.config,
            weights.residual_scale,
            mask=(key <= query) & ((key < n_sinks) | (query - key <= cache_size - n_sinks)),
        )
        x = embed(weights.embedding, ids)
        for layer in weights.layers:
            x = reference.layer(layer, x)
        shapes = replace(
            self._signature,
            seq_length=min(self._signature.seq_length, 7),
            cache_size=cache_size,
            dtype="fp32",
        )
        session = Session(EagerEngine(weights, shapes), n_sinks)
        ours, expected = session.logits(ids[0].tolist()), reference.logits(weights.head, x)[0]
        return _compare(
            ours, expected, "the reference network, with eviction", _EXACT_KL, "Please report this."
        )

    def quantized_weights(self) -> str:
        signature = self._signature
        if signature.backend == "coreml":
            self._stored = self._run(EmulatorEngine(self._path, signature, exact=True))
        else:
            self._stored = self._run(ExecuTorchEngine(self._path, signature))
        if not isinstance(self._checkpoint, Quantized):
            if signature.quality:
                return _compare(
                    self._stored,
                    self._float,
                    "the float model",
                    POOR_KL,
                    advice(signature.quantization),
                )
            fix = "The .pte holds other weights. Give the `checkpoint` and `adapter` that it was exported from."
            return _compare(self._stored, self._float, "the float model", FP16_KL, fix)
        # XNNPACK also rounds the activations, and a Core ML file its gains and biases.
        limit = (
            FP16_KL
            if signature.backend == "coreml" or not signature.quantization.linears
            else _ROUNDED_INPUTS_KL
        )
        fix = "The .pte holds other weights. Give `checkpoint` the folder that it was exported from, or the float model."
        figures = _compare(self._stored, self._float, "the weights folder", limit, fix)
        if (quality := self._checkpoint.quality) and quality.kl > POOR_KL:
            raise _Lost(
                f"against the float model, the export measured {quality}. {advice(signature.quantization)}"
            )
        return figures + (
            f"; against the float model, the export measured {quality}" if quality else ""
        )

    def lowered_program(self) -> str:
        if self._signature.backend != "coreml":
            return "the stage above ran the lowered program on ExecuTorch's runtime"
        self._emulated = self._run(EmulatorEngine(self._path, self._signature))
        against = "the same weights in fp32, on the emulator"
        figures = _compare(self._emulated, self._stored, against, FP16_KL, FP16_ADVICE, FP16_UPSETS)
        if loss := self._signature.fp16_loss:
            raise _Lost(f"on a longer text, the export measured {loss}. {FP16_ADVICE}")
        return figures

    def device(self) -> str:
        fix = "Export with `compute_units=cpu_only` to see whether the Neural Engine is the cause, and report it."
        try:
            logits = self._run(engine := ExecuTorchEngine(self._path, self._signature))
            if engine.compile_failed:
                raise _Lost(
                    f"Core ML could not compile for the Neural Engine, and uses the CPU. {INSPECT_ADVICE}"
                )
            program = read_program(self._path)
            if self._signature.compute_units == "cpu_and_ne" and (
                off := off_neural_engine(program, placement(program))
            ):
                raise _Lost(
                    f"piece {off[0]} asks for the Neural Engine, and has no op there. {INSPECT_ADVICE}"
                )
        except AneLlamaError as error:
            raise _Lost(str(error)) from error
        return _compare(logits, self._emulated, "the emulator", _DEVICE_KL, fix)
