"""A checkpoint larger than its cluster's memory, and one behind a slow connection."""

import logging
import re
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from harness import Job, race

import bundle

WORKERS, WORKER_MEMORY = 2, 500_000_000
LATENCY = 0.020


def _peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def cluster(folder):
    """Seconds for each step on a local cluster, the checkpoint's size and the workers' peak."""
    import dask.array as da
    from dask.distributed import Client, LocalCluster

    array = da.random.default_rng(0).random((1_600_000, 768), np.float32, chunks=(10_000, 768))
    prefix, seconds = folder / "cluster", {}

    def timed(step, call):
        start = time.perf_counter()
        result = call()
        seconds[step] = time.perf_counter() - start
        return result

    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            silence_logs=logging.ERROR,
        ) as workers,
        Client(workers) as client,
    ):
        before = set(client.nthreads())
        timed("Write", lambda: bundle.dask.save(prefix, {"embedding": array}))
        assert timed("Verify", lambda: bundle.dask.verify(prefix)).ok
        loaded = bundle.dask.load(prefix)["embedding"]
        total = timed("Sum", loaded.sum(dtype=np.float64).compute)
        assert total == array.sum(dtype=np.float64).compute()
        assert set(client.nthreads()) == before, "a worker was restarted"
        return seconds, array.nbytes, max(client.run(_peak).values())


class _SlowHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def parse_request(self):
        time.sleep(LATENCY)
        return super().parse_request()

    def do_GET(self):
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(self.translate_path(self.path), "rb") as file:
            file.seek(start)
            data = file.read(last + 1 - start)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{last}/*")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


def _whole(url):
    return Job(partial(bundle.load, url))


def _one_by_one(url):
    """One ranged request for each tensor, and nothing else: the index is known beforehand."""
    import fsspec

    with bundle.open(url) as checkpoint:
        tensors = list(checkpoint.values())
    fs = fsspec.filesystem("http")

    def fetch(tensor):
        (piece,) = tensor.pieces
        data = fs.cat_file(f"{url}.data-00000-of-00001", piece.offset, piece.offset + piece.size)
        return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)

    return Job(lambda: {tensor.name: fetch(tensor) for tensor in tensors})


def remote(folder, rounds):
    """Timings of a load over HTTP, and the size of the checkpoint."""
    rng = np.random.default_rng(0)
    data = {f"layer{n}/kernel": rng.random((256, 256), np.float32) for n in range(400)}
    bundle.save(folder / "remote", data)
    with _Server(("127.0.0.1", 0), partial(_SlowHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/remote"
        timings = race({"ours": partial(_whole, url), "loop": partial(_one_by_one, url)}, rounds)
        server.shutdown()
    return timings, len(data), sum(array.nbytes for array in data.values())
