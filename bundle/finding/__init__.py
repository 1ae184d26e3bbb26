"""From a path to the files of a checkpoint, and the training folder with its state file."""
