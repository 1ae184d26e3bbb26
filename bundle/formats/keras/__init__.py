"""The files in which Keras keeps weights: HDF5, alone or inside a `.keras` zip."""
