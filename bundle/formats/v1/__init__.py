"""TensorFlow's first checkpoint format, which keeps the values in the table itself."""
