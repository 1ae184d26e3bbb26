"""Jobs on whole checkpoints."""
