"""Object graphs and SavedModels: messages to objects and back, with no I/O."""
