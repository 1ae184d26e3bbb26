"""Folders in object stores, and in any other file system that fsspec has."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from bundle.storage.base import File, Folder, Kind, Sink, absent

_VERSION_KEYS = ("size", "ETag", "generation", "etag", "mtime", "created")
# S3 allows 10,000 parts, so this bounds a data file at 320 GiB.
_UPLOAD_PART = 32 << 20


class Distant(Folder):
    """A folder where each request is slow, but many can be under way."""

    threads = 16
    request_size = 4 << 20
    gap = 64 << 10


def failure(path: str, cause: object, refused: bool) -> OSError:
    """The error for a request that told us nothing about the file."""
    if refused:
        return PermissionError(
            f"{path}: access was refused ({cause}). Check the login or `storage_options`."
        )
    return ConnectionError(f"{path}: the connection or the server failed ({cause}). Try again.")


def bad_options(path: str, error: TypeError) -> ValueError:
    """The error for options that a client does not take."""
    return ValueError(
        f"{path}: the storage options do not suit its client ({error}). To give each kind of URL"
        ' its own, group them as in {"s3": {...}, "https": {...}}'
    )


@contextmanager
def _requesting(path: str) -> Iterator[None]:
    """Sort a client's many errors into absence, refusal and failure."""
    try:
        yield
    except FileNotFoundError:
        raise absent(path) from None
    except TypeError as error:
        raise bad_options(path, error) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        refused = (
            isinstance(error, PermissionError)
            or getattr(error, "code", None) in (401, 403)
            # gcsfs gives a 403, and both clients a missing login, no type that we could import.
            or any(word in cause for word in ("Forbidden", "redentials"))
        )
        raise failure(path, cause, refused) from error


class RemoteFile(File):
    """An object. Unlike an open file it can be replaced between two reads."""

    def __init__(self, folder: RemoteFolder, name: str) -> None:
        self._folder, self._name = folder, name
        info = folder.info(name)
        if not info or info["type"] != "file":
            raise absent(folder.join(name))
        self.size = info["size"]
        self.version = tuple(str(info.get(key)) for key in _VERSION_KEYS)

    def read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        folder, path = self._folder, self._folder.join(self._name)
        try:
            with _requesting(path):
                data: bytes = folder.fs.cat_file(
                    folder.key(self._name), start=offset, end=offset + size
                )
            if len(data) != size:
                raise failure(path, f"{len(data):,} of {size:,} bytes arrived", refused=False)
        except (FileNotFoundError, ConnectionError):
            if self.changed():
                raise EOFError from None
            raise
        return data

    def changed(self) -> bool:
        return self._folder.version(self._name) != self.version


class RemoteSink(Sink):
    """An upload in parts. The object appears only when it is finished."""

    def __init__(self, folder: RemoteFolder, name: str) -> None:
        self._path, self._finished = folder.join(name), False
        with _requesting(self._path):
            # Otherwise closing, even on the way out of an error, would publish what is there.
            self._file = folder.fs.open(
                folder.key(name), "wb", block_size=_UPLOAD_PART, autocommit=False
            )

    def write(self, data: bytes | memoryview) -> None:
        with _requesting(self._path):
            # The client copies all that it is given.
            for start in range(0, len(data), _UPLOAD_PART // 8):
                self._file.write(data[start : start + _UPLOAD_PART // 8])

    def finish(self, durable: bool) -> None:
        with _requesting(self._path):
            self._file.close()
            self._file.commit()
        self._finished = True

    def abandon(self) -> None:
        if self._finished:
            return
        with suppress(Exception):
            self._file.discard()
        with suppress(Exception):
            self._file.closed = True  # Or the client would upload its buffer when collected.


class RemoteFolder(Distant):
    """A prefix of keys. Only calls that take keys literally are used: others expand `[`."""

    writable = True

    def __init__(self, fs: Any, key: str, path: str) -> None:
        self.fs, self._key, self.path = fs, key.rstrip("/"), path

    @classmethod
    def at(cls, url: str, options: Mapping[str, Any]) -> RemoteFolder:
        """The folder of a URL that ends in a slash."""
        fsspec.get_filesystem_class(url.partition("://")[0])  # An unknown scheme is no failure.
        with _requesting(url):
            fs, key = fsspec.core.url_to_fs(url, **options)
        return cls(fs, key, url)

    def key(self, name: str) -> str:
        """What the client calls a name in this folder."""
        return f"{self._key}/{name}" if self._key else name

    @property
    def identity(self) -> Hashable:
        return self.fs, posixpath.normpath(self._key)

    def child(self, name: str) -> Folder:
        return RemoteFolder(self.fs, self.key(name), f"{self.path}{name}/")

    def split(self) -> tuple[Folder, str] | None:
        above, name = posixpath.split(self._key)
        if not above:
            return None
        return RemoteFolder(self.fs, above, self.path.removesuffix(f"{name}/")), name

    def info(self, name: str) -> dict[str, Any] | None:
        """What the store says of a name now, not what the client remembers."""
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError), _requesting(self.join(name)):
            return dict(self.fs.info(self.key(name)))
        return None

    def kind(self, name: str) -> Kind | None:
        info = self.info(name)
        return None if info is None else "file" if info["type"] == "file" else "folder"

    def list(self) -> dict[str, Kind]:
        self.fs.invalidate_cache()
        entries = []
        with suppress(FileNotFoundError), _requesting(self.path):
            entries = self.fs.ls(self._key, detail=True)
        # A client's listings would go stale, and answer its own later requests.
        self.fs.invalidate_cache()
        return {
            posixpath.basename(key): "file" if entry["type"] == "file" else "folder"
            for entry in entries
            if (key := entry["name"].rstrip("/")) != self._key
        }

    def open(self, name: str) -> File:
        return RemoteFile(self, name)

    def make(self, durable: bool) -> None:
        # In an object store this would create the bucket, and nothing else is needed.
        if not self.fs.async_impl:
            with _requesting(self.path):
                self.fs.makedirs(self._key, exist_ok=True)

    def create(self, name: str) -> Sink:
        return RemoteSink(self, name)

    def move(self, source: Folder, name: str, to: str) -> None:
        self.link(source, name, to, durable=True)

    def link(self, source: Folder, name: str, to: str, durable: bool) -> None:
        if not isinstance(source, RemoteFolder) or source.fs != self.fs:
            super().link(source, name, to, durable)
            return
        with _requesting(self.join(to)):
            self.fs.cp_file(source.key(name), self.key(to))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), _requesting(self.join(name)):
            self.fs.rm_file(self.key(name))

    def remove_folder(self, name: str) -> None:
        super().remove_folder(name)
        if not self.fs.async_impl:
            with suppress(FileNotFoundError), _requesting(self.join(name)):
                self.fs.rmdir(self.key(name))
