"""Bytes to values and back, with no I/O: tables, varints, checksums and the like."""
