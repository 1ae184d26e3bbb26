"""The formats, each behind the interface in `base.py`."""
