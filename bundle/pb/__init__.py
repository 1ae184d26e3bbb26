"""Modules generated from `protos/` by `protos/generate`."""
