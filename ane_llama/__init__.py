"""Export static-shape Llama models for Apple's Neural Engine, and run them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ane_llama.errors import AneLlamaError

if TYPE_CHECKING:
    from ane_llama.analysis.evaluate import evaluate
    from ane_llama.analysis.sweep import sweep
    from ane_llama.analysis.verify import verify
    from ane_llama.exporting.pipeline import export
    from ane_llama.exporting.upgrading import upgrade
    from ane_llama.runtime.input_manager import InputManager
    from ane_llama.runtime.model import load

__version__ = "0.2.0"
__all__ = [
    "AneLlamaError",
    "InputManager",
    "evaluate",
    "export",
    "load",
    "sweep",
    "upgrade",
    "verify",
]

# Imported on first use: --help must not wait for torch, nor running for the export stack.
_MODULES = {
    "export": "exporting.pipeline",
    "upgrade": "exporting.upgrading",
    "load": "runtime.model",
    "verify": "analysis.verify",
    "evaluate": "analysis.evaluate",
    "sweep": "analysis.sweep",
    "InputManager": "runtime.input_manager",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
