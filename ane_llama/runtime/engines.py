"""Three ways to turn a step's inputs into its outputs. None keeps any state of the sequence."""

import logging
import platform
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ane_llama.config import Splitting
from ane_llama.coreml.emulator import Emulator, check_inputs
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU
from ane_llama.model.static import (
    Block,
    Embedding,
    Layers,
    Logits,
    Run,
    StaticNetwork,
    WideProducts,
    key_offsets,
)
from ane_llama.model.weights import DTYPES, Weights
from ane_llama.pte.signature import Signature
from ane_llama.runtime.native_log import captured_output

log = logging.getLogger(__name__)

INSPECT_ADVICE = "`ane-llama inspect` shows where each piece runs, and the known causes."


class Engine(Protocol):
    name: str
    signature: Signature

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]: ...


class EagerEngine:
    name = "eager"

    def __init__(self, weights: Weights, signature: Signature, device: torch.device = CPU):
        build = (weights, signature.seq_length, Splitting(), DTYPES[signature.dtype])
        layers = Layers(
            {i: Block(layer, *build) for i, layer in enumerate(weights.layers)}, weights.config
        )
        logits = Logits(weights.head, *build)
        self._network = StaticNetwork(
            Embedding(weights.embedding, build[-1]), [Run(layers, len(weights.layers))], logits
        )
        self._device = device
        for module in self._network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.signature = replace(
            signature, logit_parts=logits.widths, key_offsets=key_offsets(weights, build[-1])
        )

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad(), WideProducts() if self.signature.dtype == "fp16" else nullcontext():
            return [
                output.cpu()
                for output in self._network(*(tensor.to(self._device) for tensor in inputs))
            ]


class EmulatorEngine:
    name = "emulator"

    def __init__(self, path: Path, signature: Signature, exact: bool = False):
        if signature.backend != "coreml":
            raise AneLlamaError(
                f"the emulator runs Core ML programs, and {path} is for {signature.backend}. Use `engine=executorch`."
            )
        self.signature = replace(signature, dtype="fp32") if exact else signature
        self._emulator = Emulator(path, exact)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._emulator(inputs)


def _runtime() -> Any:
    # The runtime itself. Its wrapper imports the whole export stack.
    from executorch.extension.pybindings import _C

    return _C


def has_backend(name: str) -> bool:
    return name in _runtime()._get_registered_backend_names()


def open_program(path: Path) -> Any:
    return _runtime()._load_program(str(path))


class ExecuTorchEngine:
    name = "executorch"

    def __init__(self, path: Path, signature: Signature):
        self.signature, self._path = signature, path
        if signature.backend == "coreml":
            if problem := coreml_problem():
                raise AneLlamaError(
                    f"{problem}, so ExecuTorch cannot run {path}. Use `engine=emulator`."
                )
            log.info("Loading. Core ML compiles a model on its first load, which can take minutes.")
        dtype = DTYPES[signature.dtype]
        self._specs = [
            (s, torch.int32 if n == "tokens" else dtype) for n, s in signature.inputs().items()
        ]
        log_lines: list[str] = []
        try:
            with captured_output(log_lines, crash=str(self._failure("load", "it crashed"))):
                self._program = open_program(path)  # the method borrows its memory
                self._method = self._program.load_method("forward")
        except RuntimeError as error:
            raise self._failure("load", f"{error}; {' '.join(log_lines)[-600:]}") from error
        # Core ML still loads the model, and sometimes says only this.
        self.compile_failed = any("ANECCompile() FAILED" in line for line in log_lines)
        if self.compile_failed:
            log.warning(
                "Core ML could not compile %s for the Neural Engine, so it runs on the CPU. %s",
                path,
                INSPECT_ADVICE,
            )

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        check_inputs(inputs, self._specs)
        self._borrowed = inputs  # the runtime keeps pointers to them instead of copying the cache
        try:
            return self._method.call(inputs, clone_outputs=False)
        except RuntimeError as error:
            raise self._failure("run", error) from error

    def _failure(self, action: str, error: object) -> AneLlamaError:
        advice = "Copy it again, or export it again with this release."
        if self.signature.backend == "coreml":
            advice = (
                "Core ML gives one code for most faults. Check the free disk space, delete "
                "~/Library/Caches/executorchcoreml, run `ane-llama inspect` on the file, and try an export "
                "with `compute_units=cpu_only`. Console.app has Core ML's own message."
            )
        return AneLlamaError(f"ExecuTorch could not {action} {self._path} ({error}). {advice}")


def coreml_problem() -> str | None:
    """Why this machine cannot run our Core ML files, if it cannot."""
    if platform.system() != "Darwin":
        return "Core ML runs only on Apple systems"
    if platform.machine() != "arm64":
        return "This is an Intel Mac, or an Intel Python under Rosetta, with no Neural Engine"
    version = platform.mac_ver()[0]
    if int(version.split(".")[0]) < 15:
        return f"The model needs macOS 15 or later, and this is macOS {version}"
    if not has_backend("CoreMLBackend"):
        return "This build of ExecuTorch has no Core ML backend"
    return None


def open_engine(path: Path, signature: Signature, name: str | None = None) -> Engine:
    if name is None and signature.backend == "coreml" and (problem := coreml_problem()):
        log.info("%s: running on the emulator, whose speed says nothing about a device's.", problem)
        name = "emulator"
    if name == "emulator":
        return EmulatorEngine(path, signature)
    return ExecuTorchEngine(path, signature)
