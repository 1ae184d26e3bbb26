"""From a path to a checkpoint, and from a checkpoint to arrays."""
