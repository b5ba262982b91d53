"""OLMo 3: an OLMo 2 in which three layers of four have a sliding window, and unscaled RoPE."""

from dataclasses import replace

from ane_llama.checkpoints.families import llama, olmo2
from ane_llama.checkpoints.settings import SLIDING

FAMILY = replace(
    olmo2.FAMILY,
    sliding_window=lambda keys: keys.size("sliding_window"),
    layer_types=lambda keys: llama.full_every(keys, 4, SLIDING),
    sliding_rope=lambda _, rope: {"rope_theta": rope.get("rope_theta", 5e5)},
    defaults={**olmo2.FAMILY.defaults, "sliding_window": 4096, "rope_theta": 5e5},
)
