"""Telling from a file's first bytes what it is, when it is not what its name promises."""

import re

from bundle.errors import CorruptError

HEAD_SIZE = 512

_LFS = re.compile(rb"(?:\xef\xbb\xbf)?version https://(?:git-lfs|hawser)\.github\.com/spec/")
_LFS_SIZE = re.compile(rb"^size ([0-9]+)", re.MULTILINE)
_MARKUP = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype\s|html[\s>]|head[\s>]|body[\s>]|!--|\?xml\s)", re.IGNORECASE
)
# A first record with the empty key and a `meta` field, perhaps after snappy's length and tag.
_V1 = re.compile(
    rb"(?:[\x80-\xff]{0,4}[\x01-\x7f].{1,4}?)?\0\0[\x80-\xff]{0,4}[\x01-\x7f]\x0a", re.S
)


def stand_in(head: bytes) -> CorruptError | None:
    """The error for a file that a download or a clone left in place of the real one."""
    if _LFS.match(head):
        size = _LFS_SIZE.search(head)
        real = f"the real file of {int(size[1]):,} bytes" if size else "the real file"
        return CorruptError(f"it is a Git LFS pointer, not {real}", kind="lfs-pointer")
    if _MARKUP.match(head):
        return CorruptError("it is a web page (HTML), saved in place of the file", kind="web-page")
    return None


def starts_as_v1(head: bytes) -> bool:
    """Whether a file begins as a V1 checkpoint does, whatever became of its end."""
    return _V1.match(head) is not None


def other_format(head: bytes, name: str = "") -> str | None:
    """What a file of weights in a format that we do not read is, and what opens it."""
    is_zip = head.startswith(b"PK\x03\x04")
    if head.startswith(b"\x89HDF") or name.endswith((".h5", ".hdf5")):
        return "an HDF5 (.h5) file, which Keras or h5py opens"
    if name.endswith(".keras"):
        return "a Keras 3 (.keras) file, which Keras opens"
    if (
        re.match(rb"\x80[\x02-\x05]", head)
        or (is_zip and (b"data.pkl" in head or name.endswith(".ckpt")))
        or name.endswith((".pt", ".pth"))
    ):
        return "a PyTorch or pickle file, which `torch.load` opens"
    return None
