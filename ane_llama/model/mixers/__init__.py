"""The mixers: what a sublayer computes between its norm and its add. Each is one file."""

from ane_llama.model.mixers.attention import Attention
from ane_llama.model.mixers.base import Mixer
from ane_llama.model.mixers.mlp import Mlp

__all__ = ["Attention", "Mixer", "Mlp"]
