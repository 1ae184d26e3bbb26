"""Folders on web servers.

fsspec supplies the session, and so gives `storage_options` their usual meaning. The requests are
ours, because its own report every failure as absence and cannot tell that `Range` was ignored.
"""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from bundle.storage.base import File, Folder, Kind, absent
from bundle.storage.remote import Distant, bad_options, failure
from bundle.storage.spool import Spool

_STEP = 1 << 20
_LINK = re.compile(r'href="(?:\./)?([^"/?#:]+/?)"', re.IGNORECASE)
_LARGEST_LISTING = 8 << 20


class _Site(NamedTuple):
    """What goes with every request. A password or a signature must stay out of paths we show."""

    fs: Any
    login: str
    query: str


class _Response:
    """A response whose body is still to be read."""

    def __init__(self, site: _Site, method: str, path: str, headers: Mapping[str, str]) -> None:
        self._fs = fs = site.fs
        self._url, url = path, path.replace("://", "://" + site.login, 1) + site.query
        options = {"allow_redirects": True, **fs.kwargs}
        # A compressed answer would have another length, and ranges in it another meaning.
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }

        async def send() -> aiohttp.ClientResponse:
            session: aiohttp.ClientSession = await fs.set_session()
            return await session.request(method, fs.encode_url(url), **options)

        self._response: aiohttp.ClientResponse = self._wait(send)
        self.status, self.headers = self._response.status, self._response.headers
        self.is_folder = self._response.url.path.endswith("/")

    def _wait(self, call: Any, *arguments: Any) -> Any:
        try:
            return sync(self._fs.loop, call, *arguments)
        except TypeError as error:
            raise bad_options(self._url, error) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise failure(self._url, f"{type(error).__name__}: {error}", refused=False) from error

    def check(self) -> None:
        """Raise unless the request succeeded."""
        if self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise absent(self._url)
        if self.status >= HTTPStatus.MULTIPLE_CHOICES:
            refused = self.status in (401, 403, 407)
            raise failure(self._url, f"HTTP {self.status} {self._response.reason}", refused)

    def body(self) -> Iterator[bytes]:
        """The body in parts."""
        with closing(self):
            while part := self._wait(self._response.content.read, _STEP):
                yield part

    def close(self) -> None:
        """Let go of the connection."""
        self._fs.loop.call_soon_threadsafe(self._response.release)


class WebFile(File):
    """A file at a URL. If the server ignores `Range`, it is downloaded once, as far as needed."""

    def __init__(self, folder: WebFolder, name: str) -> None:
        self._folder, self._name = folder, name
        self._download: Spool | None = None
        self._has_ranges = False
        self._asking = threading.Lock()
        with closing(folder.request("HEAD", name)) as response:
            size = response.headers.get("Content-Length") if response.status == 200 else None
        if size is None and response.status != HTTPStatus.NOT_FOUND:
            # Some servers refuse HEAD, or give no length.
            response = self._get(0, 1)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if self._download:
                size = response.headers.get("Content-Length")
            else:
                response.close()
        if response.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            response.check()
        if response.is_folder:
            raise absent(folder.join(name))
        self.size = (
            self._download.extend(math.inf) if self._download and not size else int(size or 0)
        )
        self.version = (
            self.size,
            response.headers.get("ETag"),
            response.headers.get("Last-Modified"),
        )

    def _get(self, offset: int, size: int) -> _Response:
        wanted = {"Range": f"bytes={offset}-{offset + size - 1}"}
        response = self._folder.request("GET", self._name, wanted)
        if response.status == HTTPStatus.OK:
            self._download = Spool(response.body())
        self._has_ranges = response.status == HTTPStatus.PARTIAL_CONTENT
        return response

    def read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        path, data = self._folder.join(self._name), b""
        try:
            if not self._download:
                data = self._read_range(offset, size)
            if self._download:
                data = self._download.read(offset, size)
            if len(data) != size:
                raise failure(path, f"{len(data):,} of {size:,} bytes arrived", refused=False)
        except (FileNotFoundError, ConnectionError):
            self._download = None
            if self.changed():
                raise EOFError from None
            raise
        return data

    def _read_range(self, offset: int, size: int) -> bytes:
        # Until one answer has shown that ranges work, a second request might fetch it all again.
        with nullcontext() if self._has_ranges else self._asking:
            if self._download:
                return b""
            response = self._get(offset, size)
        if response.status == HTTPStatus.OK:
            return b""
        with closing(response):
            response.check()
            if not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
                raise failure(self._folder.join(self._name), "another range arrived", refused=False)
            return b"".join(response.body())

    def changed(self) -> bool:
        return self._folder.version(self._name) != self.version


class WebFolder(Distant):
    """A URL that ends in a slash."""

    def __init__(self, site: _Site, path: str) -> None:
        self._site, self.path = site, path

    @classmethod
    def place(cls, url: str, query: str, options: Mapping[str, Any]) -> tuple[WebFolder, str]:
        """The folder and the name in a URL."""
        login = "".join(re.findall(r"^\w+://([^/]*@)", url))
        url = url.replace(login, "", 1)
        folder, _, name = (url if url.count("/") > 2 else url + "/").rpartition("/")
        return cls(_Site(HTTPFileSystem(**options), login, query), folder + "/"), unquote(name)

    def request(self, method: str, name: str, headers: Mapping[str, str] = {}) -> _Response:
        """Send one request for a name in this folder."""
        return _Response(self._site, method, self.join(name), headers)

    def join(self, name: str) -> str:
        return self.path + quote(name, errors="surrogateescape")

    def child(self, name: str) -> Folder:
        return WebFolder(self._site, self.join(name) + "/")

    def split(self) -> tuple[Folder, str] | None:
        above, _, name = self.path[:-1].rpartition("/")
        if above.endswith("/"):
            return None
        return WebFolder(self._site, above + "/"), unquote(name)

    def kind(self, name: str) -> Kind | None:
        return "file" if self.version(name) else None

    def list(self) -> dict[str, Kind]:
        """The links on the folder's page, if the server has one."""
        with closing(self.request("GET", "")) as response:
            if response.status != HTTPStatus.OK:
                return {}
            page = Spool(response.body()).read(0, _LARGEST_LISTING).decode(errors="replace")
        names = {unquote(link.rstrip("/")): link.endswith("/") for link in _LINK.findall(page)}
        return {
            name: "folder" if is_folder else "file"
            for name, is_folder in names.items()
            if name.strip(".") and "/" not in name
        }

    def open(self, name: str) -> File:
        return WebFile(self, name)
