"""Where a campaign keeps its state, its inputs and its checkpoints."""
