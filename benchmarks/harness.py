"""Times contenders in turn, each in a process of its own, and checks that they agree."""

import gc
import hashlib
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Job:
    """`run` is timed. `before` prepares each run, and `result` turns its outcome into arrays."""

    run: Callable
    before: Callable = lambda: None
    result: Callable | None = lambda outcome: outcome


@dataclass
class Timing:
    seconds: float
    peak: int
    """The most that the first run added to the process's resident memory."""


def digest(result):
    if not isinstance(result, dict):
        return hashlib.sha256(repr(result).encode()).hexdigest()
    total = hashlib.sha256()
    for name in sorted(result):
        array = np.asarray(result[name])
        total.update(f"{name} {array.dtype} {array.shape}".encode())
        total.update(b"\0".join(array.tolist()) if array.dtype == object else array.ravel())
    return total.hexdigest()


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _serve(pipe, make_job):
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
    job = make_job()
    job.before()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    resident = _memory("VmRSS")
    outcome = job.run()
    peak = _memory("VmHWM") - resident
    pipe.send((peak, job.result and digest(job.result(outcome))))
    while pipe.recv():
        del outcome
        job.before()
        gc.collect()
        start = time.perf_counter()
        outcome = job.run()
        pipe.send(time.perf_counter() - start)


def race(contenders, rounds):
    """The median time and the peak memory of each contender, after a run to warm up."""
    context = multiprocessing.get_context("spawn")
    pipes, peaks, digests, processes = {}, {}, {}, []
    for name, make_job in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(theirs, make_job), daemon=True))
        processes[-1].start()
        theirs.close()
        peaks[name], digests[name] = pipes[name].recv()
    if len(set(filter(None, digests.values()))) > 1:
        raise SystemExit(f"the results differ: {digests}")
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            times[name].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return {name: Timing(statistics.median(times[name]), peaks[name]) for name in contenders}
