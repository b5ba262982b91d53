"""Three ways to turn a step's inputs into its outputs. None keeps any state of the sequence."""

import logging
import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ane_llama.coreml.emulator import Emulator, check_inputs
from ane_llama.errors import AneLlamaError
from ane_llama.model.devices import CPU
from ane_llama.model.linear import WideProducts
from ane_llama.model.matrix import DTYPES
from ane_llama.model.static import eager_network
from ane_llama.model.weights import Weights
from ane_llama.pte.signature import Signature, WeightBytes
from ane_llama.runtime.native_log import call_quietly, captured_output

log = logging.getLogger(__name__)

INSPECT_ADVICE = "`ane-llama inspect` shows where each piece runs, and the known causes."
_LOG_CHARACTERS = 600  # of the runtime's log, in an error


class Engine(Protocol):
    name: str
    signature: Signature

    def run(self, method: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs are valid until the next call of that method, whatever else runs."""


class EagerEngine:
    name = "eager"

    def __init__(self, weights: Weights, signature: Signature, device: torch.device = CPU):
        shapes = (signature.seq_length, signature.cache_size, signature.dtype)
        methods, interface = eager_network(weights, *shapes)
        self._methods, self._device = methods.to(device), device
        self.signature = replace(
            signature.in_one_shape(),
            interface=interface,
            table=weights.table,
            weight_bytes=WeightBytes.of(weights, signature.dtype),
        )

    def run(self, method: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.no_grad(), WideProducts():
            outputs = self._methods[method](*(tensor.to(self._device) for tensor in inputs))
        return [output.cpu() for output in outputs]


class EmulatorEngine:
    name = "emulator"

    def __init__(self, path: Path, signature: Signature, exact: bool = False):
        if signature.backend != "coreml":
            raise AneLlamaError(
                f"the emulator runs Core ML programs, and {path} is for {signature.backend}. "
                "Use `engine=executorch`."
            )
        self.signature = signature.widened() if exact else signature
        self._methods = {name: Emulator(path, exact, name) for name in signature.program_methods}

    def run(self, method: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self._methods[method](inputs)


@cache
def _runtime() -> Any:
    # The runtime itself. Its wrapper imports the whole export stack.
    from executorch.extension.pybindings import _C

    # Its thread pool reports on the CPU when it starts, which would be in the first load.
    call_quietly(_C._threadpool_get_thread_count)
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
            problem = coreml_problem()
            if problem:
                raise AneLlamaError(
                    f"{problem}, so ExecuTorch cannot run {path}. Use `engine=emulator`."
                )
            log.info("Loading. Core ML compiles a model on its first load, which can take minutes.")
        self._specs = {
            name: [(tensor.shape, DTYPES[tensor.dtype]) for tensor in method.inputs]
            for name, method in signature.program_methods.items()
        }
        self._borrowed: dict[str, Sequence[Tensor]] = {}
        log_lines: list[str] = []
        try:
            with captured_output(log_lines, crash=str(self._failure("load", "it crashed"))):
                # The methods of one program share its memory, where the head would overwrite the
                # body's outputs. So each has a program of its own, which must outlive it.
                self._programs = {name: open_program(path) for name in self._specs}
                self._methods = {
                    name: program.load_method(name) for name, program in self._programs.items()
                }
        except RuntimeError as error:
            details = " ".join(log_lines)[-_LOG_CHARACTERS:]
            raise self._failure("load", f"{error}; {details}" if details else error) from error
        # Core ML still loads the model, and sometimes says only this.
        self.compile_failed = any("ANECCompile() FAILED" in line for line in log_lines)
        if self.compile_failed:
            log.warning(
                "Core ML could not compile %s for the Neural Engine, so it runs on the CPU. %s",
                path,
                INSPECT_ADVICE,
            )

    def run(self, method: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        specs = self._specs[method]
        if self.signature.flexible:  # ExecuTorch checks the sizes against their bounds
            specs = [(x.shape, dtype) for x, (_, dtype) in zip(inputs, specs, strict=False)]
        check_inputs(inputs, specs)
        # The runtime keeps pointers to them instead of copying the cache.
        self._borrowed[method] = inputs
        try:
            return self._methods[method].call(inputs, clone_outputs=False)
        except RuntimeError as error:
            raise self._failure("run", error) from error

    def _failure(self, action: str, error: object) -> AneLlamaError:
        advice = "Copy it again, or export it again with this release."
        if self.signature.backend == "coreml":
            advice = (
                "Core ML gives one code for most faults. Check the free disk space, delete "
                "~/Library/Caches/executorchcoreml, run `ane-llama inspect` on the file, and try "
                "an export with `compute_units=cpu_only`. Console.app has Core ML's own message."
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
    problem = coreml_problem() if name is None and signature.backend == "coreml" else None
    if problem:
        log.info("%s: running on the emulator, whose speed says nothing about a device's.", problem)
        name = "emulator"
    if name == "emulator":
        return EmulatorEngine(path, signature)
    return ExecuTorchEngine(path, signature)
