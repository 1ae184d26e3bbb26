"""Measures tensorbundle beside TensorFlow, safetensors and plain I/O. Linux only.

    python benchmarks/run.py [speed] [scale] [writeback] [distributed] [--publish]

It takes some 25 minutes, and needs about 16 GB of memory and as much free disk.
"""

import argparse
import compileall
import os
import platform
import re
import shutil
import tempfile
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import distributed_jobs
import jobs
from harness import race

DOCS = Path(__file__).parent.parent / "docs"
US, TF, SAFE, BARE = "tensorbundle", "TensorFlow", "safetensors", "plain I/O"


class Row(NamedTuple):
    title: str
    workload: str
    contenders: dict
    targets: dict
    """How many times faster than a peer we must be."""


def _loads(safetensors=True):
    peers = {SAFE: jobs.safetensors_load} if safetensors else {}
    return {US: jobs.our_load, TF: jobs.tf_load, **peers, BARE: jobs.bare_read}


SAVES = {US: jobs.our_save, TF: jobs.tf_save, SAFE: jobs.safetensors_save, BARE: jobs.bare_write}
ROWS = [
    Row("Load GPT-2 small (498 MB)", "gpt2", _loads(), {TF: 2.5, SAFE: 1.2}),
    Row(
        "Verify it", "gpt2", {US: jobs.our_verify, TF: jobs.tf_load, BARE: jobs.bare_scan}, {TF: 5}
    ),
    Row("Save it, not durable", "gpt2", SAVES, {TF: 3, SAFE: 1}),
    Row(
        "Save it, durable",
        "gpt2",
        {name: partial(SAVES[name], durable=True) for name in (US, BARE)},
        {BARE: 1 / 1.1},
    ),
    Row("Load it, cold cache", "gpt2", {n: partial(jobs.cold, j) for n, j in _loads().items()}, {}),
    Row("Load one 498 MB tensor", "huge", _loads(safetensors=False), {}),
    Row("Load 100,000 small tensors", "small", _loads(), {SAFE: 1.3}),
    Row("Save them, not durable", "small", SAVES, {SAFE: 1}),
    Row("List them", "small", {US: jobs.our_list, TF: jobs.tf_list}, {TF: 1.5}),
    Row("Open them and load one", "small", {US: jobs.our_one, TF: jobs.tf_one}, {TF: 10}),
    Row("`ls` of GPT-2, whole process", "gpt2", {US: jobs.our_ls, TF: jobs.tf_ls}, {TF: 20}),
    Row("Load a million short strings", "strings", _loads(safetensors=False), {TF: 0.5}),
    Row("Save those strings", "strings", {n: SAVES[n] for n in (US, TF, BARE)}, {TF: 0.5}),
    Row("Load a 200 MB V1 file", "v1", _loads(safetensors=False), {TF: 1}),
]
SCALED = {"gpt2": "GPT-2's shapes", "huge": "One tensor", "small": "Small tensors"}
OPERATIONS = {
    "load": jobs.our_load,
    "verify": jobs.our_verify,
    "save": jobs.our_save,
    "copy": jobs.our_copy,
}


def ms(timing):
    return f"{timing.seconds * 1000:,.0f} ms"


def mb(size):
    return f"{size / 1e6:,.0f} MB"


class Tables:
    """Markdown tables by name, printed as they grow."""

    def __init__(self):
        self.text = {}

    def row(self, name, *cells):
        line = f"| {' | '.join(cells)} |\n"
        if name not in self.text:
            line += "|" + " --- |" * len(cells) + "\n"
            print()
        self.text[name] = self.text.get(name, "") + line
        print(line, end="", flush=True)


def speed(folder, options, tables):
    tables.row("speed", "Work", US, TF, SAFE, BARE, "Target")
    results = {}
    for row in ROWS:
        if not re.search(options.match, row.title):
            continue
        jobs.prepare(folder, row.workload)
        contenders = {n: partial(job, folder, row.workload) for n, job in row.contenders.items()}
        timings = results[row.title] = race(contenders, options.rounds)
        ratios = {name: timing.seconds / timings[US].seconds for name, timing in timings.items()}
        peers = (
            f"{ms(timings[n])} ({ratios[n]:.2f}x)" if n in timings else "" for n in (TF, SAFE, BARE)
        )
        targets = (
            f"{target:.2g}x {name}: {'met' if ratios[name] >= target else 'MISSED'}"
            for name, target in row.targets.items()
        )
        tables.row("speed", row.title, ms(timings[US]), *peers, "; ".join(targets))
    tables.row("memory", "Work", US, TF, SAFE)
    for title, timings in results.items():
        if "process" not in title and {TF, SAFE} & timings.keys():
            peaks = (mb(timings[name].peak) if name in timings else "" for name in (US, TF, SAFE))
            tables.row("memory", title, *peaks)
    return results


def scale(folder, options, tables):
    tables.row("scale", "Work", "Time", "At 10x", "Growth", "Memory", "At 10x")
    for workload, title in SCALED.items():
        if not re.search(options.match, title):
            continue
        sizes = workload, f"{workload}_x10"
        for size in sizes:
            jobs.prepare(folder, size)
        for operation, job in OPERATIONS.items():
            usual, large = (race({US: partial(job, folder, size)}, 3)[US] for size in sizes)
            growth = f"{large.seconds / usual.seconds:.1f}x"
            cells = ms(usual), ms(large), growth, mb(usual.peak), mb(large.peak)
            tables.row("scale", f"{title}: {operation}", *cells)
        for path in folder.glob(f"{sizes[1]}.*"):
            path.unlink()
    shutil.rmtree(folder / "scratch", ignore_errors=True)


def writeback(folder, options, tables):
    """How much of a save's growth is the system's own."""
    tables.row("writeback", "Writer", "498 MB", "5 GB", "Growth")
    races = []
    for size in ("huge", "huge_x10"):
        jobs.prepare(folder, size)
        races.append(race({n: partial(SAVES[n], folder, size) for n in (US, BARE)}, 3))
    for name in (US, BARE):
        usual, large = (timings[name] for timings in races)
        growth = f"{large.seconds / usual.seconds:.1f}x"
        tables.row("writeback", name, ms(usual), ms(large), growth)


def distributed(folder, options, tables):
    seconds, size, peak = distributed_jobs.cluster(folder)
    workers = f"{distributed_jobs.WORKERS} of {mb(distributed_jobs.WORKER_MEMORY)}"
    tables.row("cluster", "Checkpoint", "Workers", *seconds, "Largest worker")
    tables.row("cluster", mb(size), workers, *(f"{s:.1f} s" for s in seconds.values()), mb(peak))
    timings, count, size = distributed_jobs.remote(folder, 3)
    ratio = timings["loop"].seconds / timings["ours"].seconds
    tables.row("remote", "Checkpoint", "`load`", "A request for each tensor", "Target")
    loop, target = f"{ms(timings['loop'])} ({ratio:.1f}x)", "met" if ratio >= 5 else "MISSED"
    tables.row("remote", f"{count} tensors, {mb(size)}", ms(timings["ours"]), loop, f"5x: {target}")


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    packages = ", ".join(f"{n} {version(n)}" for n in ("numpy", "tensorflow-cpu", "safetensors"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()},"
        f" {memory:.0f} GiB, Linux, Python {platform.python_version()}, {packages}.\n"
    )


def draw(results, path):
    from matplotlib.figure import Figure

    colours = {US: "#1f6feb", TF: "#e8833a", SAFE: "#8a8f98"}
    shown = {title: timings for title, timings in results.items() if TF in timings}
    figure = Figure((10, 1.15 * -(-len(shown) // 3)), layout="constrained")
    for number, (title, timings) in enumerate(shown.items(), 1):
        axes = figure.add_subplot(-(-len(shown) // 3), 3, number)
        names = [name for name in colours if name in timings]
        seconds = [timings[name].seconds for name in names]
        bars = axes.barh(names, seconds, color=[colours[name] for name in names])
        axes.bar_label(bars, [ms(timings[name]) for name in names], padding=3, fontsize=8)
        axes.set_title(title.replace("`", ""), loc="left", fontsize=9, fontweight="bold")
        axes.set(xlim=(0, 1.35 * max(seconds)), ylim=(2.5, -0.5), xticks=[], frame_on=False)
        axes.tick_params(length=0, labelsize=8)
    figure.savefig(path, dpi=110)


def publish(blocks):
    page = DOCS / "performance.md"
    text = page.read_text()
    for name, block in blocks.items():
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        text = text[: text.index(start) + len(start)] + block + text[text.index(end) :]
    page.write_text(text)


def main():
    parts = {"speed": speed, "scale": scale, "writeback": writeback, "distributed": distributed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--match", default="", help="only rows whose title has this pattern")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to put the files (default: the temporary folder)")
    parser.add_argument("--publish", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    # Import times are compared, so nobody may have to compile first.
    for package in ("bundle", "tensorflow", "keras", "safetensors"):
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=2)
    print(machine(), end="")
    tables = Tables()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        results = {
            name: parts[name](Path(folder), options, tables) for name in options.parts or parts
        }
    if options.publish:
        publish({"machine": machine(), **tables.text})
        if "speed" in results:
            draw(results["speed"], DOCS / "speed.png")


if __name__ == "__main__":
    main()
