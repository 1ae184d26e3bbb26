"""`verify` and `diff`: is it intact, and is it the same?"""

from dataclasses import asdict
from typing import Any

import click

import bundle
from bundle.cli.options import (
    choice_options,
    json_option,
    path_argument,
    storage_option,
    threads_option,
)
from bundle.cli.terminal import complain, progress_bar, say, say_json, say_table
from bundle.reading.display import counted, size_text


@click.command()
@path_argument("paths", nargs=-1, required=True)
@click.option("--finite", is_flag=True, help="Also fail on NaN or infinity.")
@json_option
@threads_option
@storage_option
def verify(paths: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """Check that checkpoints are intact, and say what is wrong with those that are not."""
    status, results = 0, []
    for path in paths:
        try:
            with progress_bar(path) as progress:
                report = bundle.verify(path, progress=progress, **options)
        except OSError as error:  # Not found or not reachable: the others are still checked.
            complain(str(error))
            status = 2
            results.append({"path": path, "ok": False, "error": str(error)})
            continue
        status = max(status, int(not report.ok))
        results.append({"path": path, "ok": report.ok, **asdict(report)})
        if as_json:
            continue
        if report.ok:
            content = f"{counted(report.num_tensors, 'tensor')}, {size_text(report.nbytes)}"
            say(f"{report.prefix}: OK ({content})")
        else:
            say(f"{report.prefix}: FAILED ({counted(len(report.problems), 'problem')})")
        say(*(f"  {problem.kind}: {problem}" for problem in report.problems))
        say(*(f"  warning: {warning}" for warning in report.warnings))
    if as_json:
        say_json({"ok": not status, "checkpoints": results})
    return status


@click.command()
@path_argument("a")
@path_argument("b")
@click.option("--rtol", default=0.0, help="Tolerance relative to B's value.")
@click.option("--atol", default=0.0, help="Absolute tolerance.")
@click.option(
    "--sort",
    type=click.Choice(["name", "norm", "difference"]),
    default="name",
    help="List the changed tensors by name, by their norm's change or by their largest difference.",
)
@choice_options
@json_option
@threads_option
@storage_option
def diff(a: str, b: str, sort: str, as_json: bool, **options: Any) -> int:
    """Compare the tensors of two checkpoints, however each is stored."""
    from bundle.tools.diff import changed_in_order, rows_of

    with progress_bar("comparing") as progress:
        found = bundle.diff(a, b, progress=progress, **options)
    if as_json:
        names = found.changed if sort == "name" else changed_in_order(found, sort)
        changed = {name: found.changed[name]._asdict() for name in names}
        say_json({"equal": found.equal, **asdict(found), "changed": changed})
        return int(not found.equal)
    say_table(rows_of(found, sort))
    if found.equal:
        say(f"equal: {counted(found.num_compared, 'tensor')}")
    return int(not found.equal)
