"""From a checkpoint to a .pte: load, quantize, split, lower, write."""
