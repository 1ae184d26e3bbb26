"""A training loop's checkpoints: saving them in the background, and choosing which to keep."""
