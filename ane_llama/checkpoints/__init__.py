"""Open a checkpoint of any supported format as one config and one set of tensor names."""

from ane_llama.checkpoints.checkpoint import Checkpoint
from ane_llama.checkpoints.opening import open_checkpoint
from ane_llama.checkpoints.params import check_params

__all__ = ["Checkpoint", "check_params", "open_checkpoint"]
