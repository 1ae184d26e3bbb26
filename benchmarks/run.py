"""Measures tensorbundle beside TensorFlow, safetensors and plain I/O. Linux only.

    python benchmarks/run.py [speed] [growth] [scale] [writeback] [distributed] [--publish]

It takes 30 to 60 minutes, and needs about 16 GB of memory and as much free disk.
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

import distributed_jobs
import growth_jobs
import jobs
from harness import race
from publishing import DOCS, publish
from rows import ROWS, SAFE, SCRIPT, TF

US, BARE = "tensorbundle", "bare"
TYPES = "float64", "int64"
SCALED = {"gpt2": "GPT-2's shapes", "huge": "One tensor", "small": "Small tensors"}
OPERATIONS = {
    "load": jobs.our_load,
    "verify": jobs.our_verify,
    "save": jobs.our_save,
    "copy": jobs.our_copy,
}


def ms(timing):
    return f"{timing.seconds * 1000:,.{int(timing.seconds < 0.02)}f} ms"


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
    tables.row(
        "speed", "Work", US, "Memory", "Against", "Time", "Memory", "Ratio", "Target", "Bare"
    )
    results = {}
    for row in ROWS:
        if not re.search(options.match, row.title):
            continue
        jobs.prepare(folder, row.workload)
        ways = {(peer.name, n): way for peer in row.peers for n, way in enumerate(peer.ways)}
        ways = {US: row.ours, **ways, **({BARE: row.bare} if row.bare else {})}
        contenders = {name: partial(way, folder, row.workload) for name, way in ways.items()}
        timings = row.race(contenders, options.rounds)
        ours, bare = timings[US], ms(timings[BARE]) if row.bare else ""
        results[row.title] = {US: ours}
        head = row.title, ms(ours), "" if "whole process" in row.title else mb(ours.peak)
        for peer in row.peers:
            theirs = (timings[peer.name, n] for n in range(len(peer.ways)))
            best = results[row.title][peer.name] = min(theirs, key=lambda timing: timing.seconds)
            ratio = best.seconds / ours.seconds
            target = (
                peer.target and f"{peer.target:g}x: {'met' if ratio >= peer.target else 'MISSED'}"
            )
            memory = mb(best.peak) if head[2] or not head[0] else ""
            cells = peer.name, ms(best), memory, f"{ratio:.2f}x", target or ""
            tables.row("speed", *head, *cells, bare)
            head, bare = ("", "", ""), ""
    return results


def growth(folder, options, tables):
    tables.row("growth", "Work", "Time", "At 10x", "Growth", "Memory", "At 10x")
    for title, job, size in (
        ("`stats` of 400 column slices", growth_jobs.column_stats, 400),
        ("`convert` of 400 column slices", growth_jobs.column_convert, 400),
        ("Indexing each of 2,000 slices", growth_jobs.each_slice, 2000),
        ("`average` of 20 sources", growth_jobs.many_sources, 20),
    ):
        if re.search(options.match, title):
            timings = race({n: partial(job, folder, n) for n in (size, 10 * size)}, 3)
            tables.row("growth", title, *_grown(*timings.values()))
    types = race({name: partial(growth_jobs.typed_diff, folder, name) for name in TYPES}, 5)
    tables.row("types", "Work", *TYPES)
    tables.row("types", "`diff` of 20 million values", *map(ms, types.values()))


def _grown(usual, large):
    growth = f"{large.seconds / usual.seconds:.1f}x"
    return ms(usual), ms(large), growth, mb(usual.peak), mb(large.peak)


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
            tables.row("scale", f"{title}: {operation}", *_grown(usual, large))
        for path in folder.glob(f"{sizes[1]}.*"):
            path.unlink()
    shutil.rmtree(folder / "scratch", ignore_errors=True)


def writeback(folder, options, tables):
    """How much of a save's growth is the system's own."""
    tables.row("writeback", "Writer", "498 MB", "5 GB", "Growth")
    writers = {
        US: jobs.our_save,
        "a plain write": jobs.plain_write,
        "a plain write, space claimed first": partial(jobs.plain_write, reserve=True),
    }
    races = []
    for size in ("huge", "huge_x10"):
        jobs.prepare(folder, size)
        races.append(race({n: partial(job, folder, size) for n, job in writers.items()}, 3))
    for name in writers:
        tables.row("writeback", name, *_grown(*(timings[name] for timings in races))[:3])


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

    colours = {US: "#1f6feb", TF: "#e8833a", SAFE: "#8a8f98", SCRIPT: "#3a9a5c"}
    shown = {title: timings for title, timings in results.items() if {TF, SCRIPT} & set(timings)}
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


def main():
    parts = {part.__name__: part for part in (speed, growth, scale, writeback, distributed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--match", default="", help="only rows whose title has this pattern")
    parser.add_argument("--rounds", type=int, default=9)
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
