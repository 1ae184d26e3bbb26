"""Real servers on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

NO_CLOUD = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*arguments):
    """Run a Python server, whose arguments have `{}` for its port. Gives its URL."""
    port = free_port()
    command = [sys.executable, *(argument.format(port) for argument in arguments)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, **NO_CLOUD}, **quiet) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None, f"{command} did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


class Handler(SimpleHTTPRequestHandler):
    def do_HEAD(self):
        if self._admit():
            super().do_HEAD() if self.server.head else self.send_error(405)

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        if not self._admit():
            return
        if not os.path.isfile(path):
            super().do_GET()
            return
        with open(path, "rb") as file:
            whole = data = file.read()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if wanted and server.ranges else 200)
        if wanted and server.ranges:
            data = whole[int(wanted[1]) : int(wanted[2]) + 1]
            last = int(wanted[1]) + len(data) - 1
            self.send_header("Content-Range", f"bytes {wanted[1]}-{last}/{len(whole)}")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Last-Modified", self.date_time_string(os.path.getmtime(path)))
        self.end_headers()
        server.sent.append((os.path.basename(path), len(data)))
        with server.lock:
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(server.delay)
        with server.lock:
            server.active -= 1
        self.wfile.write(data[: len(data) // 2] if server.drop and ".data" in path else data)

    def _admit(self):
        self.server.requests += 1
        if self.server.token and self.headers.get("Authorization") != self.server.token:
            self.send_error(403)
            return False
        return True

    def list_directory(self, path):
        return super().list_directory(path) if self.server.listing else self.send_error(404)

    def log_message(self, *arguments):
        pass


class WebServer(ThreadingHTTPServer):
    """Serves a folder, counts what it sends, and misbehaves on request."""

    request_queue_size = 64
    ranges = head = True
    listing = drop = token = False
    delay = requests = active = most_active = 0

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url, self.sent, self.lock = (
            f"http://127.0.0.1:{self.server_port}",
            [],
            threading.Lock(),
        )
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def data_sent(self):
        return [size for name, size in self.sent if ".data" in name]

    def handle_error(self, request, address):
        pass  # Clients hang up once they have enough.

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
