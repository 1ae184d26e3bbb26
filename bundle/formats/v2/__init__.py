"""TensorFlow's current checkpoint format, the tensor bundle: an index, and data files."""
