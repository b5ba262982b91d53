"""The mixers: what a sublayer computes between its norm and its add. Each is one file."""

from ane_llama.model.mixers.attention import Attention
from ane_llama.model.mixers.base import Mixer
from ane_llama.model.mixers.delta_net import DeltaNet
from ane_llama.model.mixers.layer_input import LayerInput
from ane_llama.model.mixers.mlp import Mlp
from ane_llama.model.mixers.short_conv import ShortConv

__all__ = ["Attention", "DeltaNet", "LayerInput", "Mixer", "Mlp", "ShortConv"]
