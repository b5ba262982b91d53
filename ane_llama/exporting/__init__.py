"""From a checkpoint to a .pte: the options, and the lowering for each backend."""
