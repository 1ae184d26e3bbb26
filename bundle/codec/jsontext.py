"""Bounds on JSON, which takes up to 25 times its size in memory once it is parsed."""

from collections.abc import Callable

from bundle.errors import UnsupportedError

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
"""What parsing raises, and what using values of the wrong kind does."""

LARGEST = 100_000_000
"""In bytes. It is the limit of the safetensors library."""
# This is enough for a header of over a million tensors.
_MOST_VALUES = 15_000_000


def is_within_bounds(text: bytes) -> bool:
    """Whether it is safe to parse a text."""
    # Every value but the outermost follows one of these signs.
    return len(text) <= LARGEST and sum(map(text.count, (b",", b":", b"["))) <= _MOST_VALUES


def fetch(size: int, read: Callable[[], bytes], what: str) -> bytes:
    """The `size` bytes that `read` gives, if it is safe to parse them. `what` names them."""
    if size > LARGEST or not is_within_bounds(text := read()):
        raise UnsupportedError(f"{what} has over {LARGEST:,} bytes or {_MOST_VALUES:,} values")
    return text
