"""Reading the members of a zip: an archive of checkpoints, an `.npz` or a `.keras` file.

`zipfile` reads the directory. Members are unpacked here, because `zipfile` puts no bound on how
much one read of a bzip2 or LZMA member may unpack, and cannot share a file between threads.
"""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bundle.errors import CorruptError, UnsupportedError

_STEP = 1 << 20
# Only the lengths of the name and of the extra field matter in a member's own header.
_LOCAL_HEADER = struct.Struct("<26xHH")
_UTF8_NAMES = 0x800
_ENCRYPTED = 0x1
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, lzma.LZMAError)


class FileObject(io.RawIOBase):
    """A function that reads byte ranges, as the file object that other libraries want."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._size - self._position), 0)
        if size:
            memoryview(buffer)[:size] = self._read(self._position, size)
        self._position += size
        return size


@contextmanager
def unpacking(path: str) -> Iterator[None]:
    """Report what the standard library finds wrong with an archive as our errors."""
    try:
        yield
    except (*_DAMAGE, EOFError, UnicodeError, struct.error) as error:
        raise _damaged(path, error) from None
    except NotImplementedError as error:
        raise UnsupportedError(f"the archive cannot be unpacked ({error})", file=path) from None


def _damaged(path: str, cause: object) -> CorruptError:
    reason = f"the archive is damaged or incomplete ({cause})"
    return CorruptError(reason, kind="bad-archive", file=path)


class Zip:
    """The files in a zip, by name. Any thread may read them."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, path: str) -> None:
        self._read, self._size, self._path = read, size, path
        with unpacking(path):
            listed = zipfile.ZipFile(FileObject(read, size)).infolist()
        self.members = {_name_of(info): info for info in listed if not info.is_dir()}

    def _exactly(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= self._size - size:
            raise _damaged(self._path, "a member reaches past its end")
        return self._read(offset, size)

    def is_plain(self, info: zipfile.ZipInfo) -> bool:
        """Whether a member's bytes lie in the zip as they are."""
        return info.compress_type == zipfile.ZIP_STORED

    def start_of(self, info: zipfile.ZipInfo) -> int:
        """The offset of a member's stored bytes."""
        if info.flag_bits & _ENCRYPTED:
            raise UnsupportedError("the archive needs a password", file=self._path)
        header = self._exactly(info.header_offset, _LOCAL_HEADER.size)
        return info.header_offset + len(header) + int(sum(_LOCAL_HEADER.unpack(header)))

    def unpack(self, info: zipfile.ZipInfo, step: int = _STEP) -> Iterator[bytes]:
        """A member's bytes, at most `step` at a time. Its CRC is compared before the last part."""
        start, end = self.start_of(info), self.start_of(info) + info.compress_size
        parts = (self._exactly(at, min(step, end - at)) for at in range(start, end, step))
        crc = size = 0
        for part in parts if self.is_plain(info) else self._decompress(info, parts, step):
            crc, size = zlib.crc32(part, crc), size + len(part)
            if size >= info.file_size and (crc, size) != (info.CRC, info.file_size):
                raise _damaged(self._path, f"the CRC of {_name_of(info)!r} does not match")
            yield part
        if size < info.file_size:
            raise _damaged(self._path, f"{_name_of(info)!r} is cut short")

    def _decompress(
        self, info: zipfile.ZipInfo, parts: Iterator[bytes], step: int
    ) -> Iterator[bytes]:
        if info.compress_type not in _DECOMPRESSORS:
            reason = f"the archive uses compression method {info.compress_type}, which we lack"
            raise UnsupportedError(reason, file=self._path)
        decompressor = _DECOMPRESSORS[info.compress_type]()
        for number, data in enumerate(parts):
            if number == 0 and info.compress_type == zipfile.ZIP_LZMA:
                # A zip has 4 bytes of its own before LZMA's 5 of settings, and omits the size.
                data = data[4:9] + b"\xff" * 8 + data[9:]
            while not decompressor.eof:
                try:
                    part = decompressor.decompress(data, step)
                except (*_DAMAGE, OSError) as error:  # OSError is how bz2 reports bad data.
                    raise _damaged(self._path, error) from None
                if not part:
                    break
                yield part
                # zlib hands back the input that it has not used, while the others keep it.
                data = getattr(decompressor, "unconsumed_tail", b"")


_DECOMPRESSORS: dict[int, Callable[[], Any]] = {
    zipfile.ZIP_DEFLATED: lambda: zlib.decompressobj(-zlib.MAX_WBITS),
    zipfile.ZIP_BZIP2: bz2.BZ2Decompressor,
    zipfile.ZIP_LZMA: lambda: lzma.LZMADecompressor(lzma.FORMAT_ALONE),
}


def _name_of(info: zipfile.ZipInfo) -> str:
    # Most archivers write UTF-8 without setting the flag, and `zipfile` then decodes it as cp437.
    encoding = "utf-8" if info.flag_bits & _UTF8_NAMES else "cp437"
    return info.filename.encode(encoding).decode(errors="replace")
