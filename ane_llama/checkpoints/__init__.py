"""Open a checkpoint of any supported format as one config and one set of tensor names."""

from ane_llama.checkpoints.checkpoint import Checkpoint
from ane_llama.checkpoints.locate import open_tokenizer
from ane_llama.checkpoints.opening import open_checkpoint
from ane_llama.checkpoints.params import check_params
from ane_llama.checkpoints.reading import fingerprint, read_head, read_layer, read_weights

__all__ = [
    "Checkpoint",
    "check_params",
    "fingerprint",
    "open_checkpoint",
    "open_tokenizer",
    "read_head",
    "read_layer",
    "read_weights",
]
