"""FTP and SFTP servers on loopback, each for one folder and for the login `dummy:secret`."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from functools import wraps

import paramiko

from support.servers import serving

# We need a rename that replaces a file, and on Windows this server's own does not.
_FTP = "import os; os.rename = os.replace; from pyftpdlib.__main__ import main; main()"


@contextmanager
def ftp_server(folder):
    start = "-i", "127.0.0.1", "-p", "{}", "-w", "-d", str(folder), "-u", "dummy", "-P", "secret"
    with serving("-c", _FTP, *start) as url:
        yield url.replace("http://", "ftp://dummy:secret@")


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        is_right = (username, password) == ("dummy", "secret")
        return paramiko.AUTH_SUCCESSFUL if is_right else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def _answering(method):
    @wraps(method)
    def answer(self, *arguments):
        try:
            result = method(self, *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answer


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        self._root = root

    def _at(self, path):
        return self._root / self.canonicalize(path).lstrip("/")

    @_answering
    def list_folder(self, path):
        entries = self._at(path).iterdir()
        return [paramiko.SFTPAttributes.from_stat(at.stat(), at.name) for at in entries]

    @_answering
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(self._at(path).stat())

    @_answering
    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = handle.writefile = self._at(path).open(
            "wb" if flags & os.O_WRONLY else "rb"
        )
        return handle

    @_answering
    def remove(self, path):
        self._at(path).unlink()

    @_answering
    def posix_rename(self, old, new):
        os.replace(self._at(old), self._at(new))

    @_answering
    def mkdir(self, path, attributes):
        self._at(path).mkdir()

    @_answering
    def rmdir(self, path):
        self._at(path).rmdir()


@contextmanager
def sftp_server(folder):
    key, transports = paramiko.ECDSAKey.generate(), []

    def serve():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files, folder)
                transport.start_server(threading.Event(), _Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"sftp://dummy:secret@127.0.0.1:{listener.getsockname()[1]}"
    for transport in transports:
        transport.close()
