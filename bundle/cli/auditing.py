"""`verify` and `prune`: what in a folder is intact, and what can go?"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click

import bundle
from bundle.cli.options import json_option, path_argument, storage_option, threads_option
from bundle.cli.terminal import complain, progress_bar, say, say_json, say_table
from bundle.errors import CheckpointNotFoundError, some
from bundle.reading.display import counted, size_text
from bundle.storage.paths import StorageOptions


@click.command()
@path_argument("paths", nargs=-1, required=True)
@click.option("--recursive", "-r", is_flag=True, help="Check every checkpoint in these trees.")
@click.option("--finite", is_flag=True, help="Also fail on NaN or infinity.")
@json_option
@threads_option
@storage_option
def verify(paths: tuple[str, ...], recursive: bool, as_json: bool, **options: Any) -> int:
    """Check that checkpoints are intact, and say what is wrong with those that are not."""
    results: list[dict[str, Any]] = []
    summary = {"intact": 0, "damaged": 0, "unchecked": 0}
    told: set[bundle.Problem] = set()
    for given in paths:
        targets = (
            _everything_in(given, options["storage_options"]) if recursive else [(given, None)]
        )
        for path, error in targets:
            outcome = error or _verify(path, options)
            if isinstance(outcome, OSError):
                complain(str(outcome))
                summary["unchecked"] += 1
                results.append({"path": path, "ok": False, "error": str(outcome)})
                continue
            summary["intact" if outcome.ok else "damaged"] += 1
            results.append({"path": path, "ok": outcome.ok, **asdict(outcome)})
            if not as_json:
                _say_report(outcome, told if recursive else set())
    status = 2 if summary["unchecked"] else 1 if summary["damaged"] else 0
    if as_json:
        more = {"summary": summary} if recursive else {}
        say_json({"ok": not status, "checkpoints": results, **more})
    elif recursive:
        checked = counted(summary["intact"] + summary["damaged"], "checkpoint")
        unchecked = f"; {counted(summary['unchecked'], 'path')} could not be checked"
        counts = f"{summary['intact']:,} intact, {summary['damaged']:,} damaged"
        say("", f"{checked}: {counts}{unchecked if summary['unchecked'] else ''}")
    return status


def _verify(path: str, options: dict[str, Any]) -> "bundle.Report | OSError":
    try:
        with progress_bar(path) as progress:
            return bundle.verify(path, progress=progress, **options)
    except OSError as error:  # Not found or not reachable: the others are still checked.
        return error


def _everything_in(path: str, options: StorageOptions) -> Iterator[tuple[str, OSError | None]]:
    """The checkpoints in a tree, and the folders that could not be listed."""
    from bundle.tools.find import existing_folder, walk

    unlisted: list[tuple[str, OSError]] = []
    try:
        top = existing_folder(path, options)
        prefixes = [
            f.location.prefix for f in walk(top, lambda at, e: unlisted.append((at.path, e)))
        ]
    except (NotADirectoryError, CheckpointNotFoundError):
        prefixes = []
    except OSError as error:
        prefixes, unlisted = [], [(path, error)]
    # A path with nothing under it may be a checkpoint itself. If not, `verify` says what it is.
    yield from ((prefix, None) for prefix in (prefixes if prefixes or unlisted else [path]))
    yield from unlisted


def _say_report(report: "bundle.Report", told: "set[bundle.Problem]") -> None:
    """Print a report. A warning about a whole folder is given with its first checkpoint only."""
    if report.ok:
        content = f"{counted(report.num_tensors, 'tensor')}, {size_text(report.nbytes)}"
        say(f"{report.prefix}: OK ({content})")
    else:
        say(f"{report.prefix}: FAILED ({counted(len(report.problems), 'problem')})")
    say(*(f"  {problem.kind}: {problem}" for problem in report.problems))
    say(*(f"  warning: {warning}" for warning in report.warnings if warning not in told))
    told.update(report.warnings)
    if report.skipped:
        others = f"{counted(len(report.skipped), 'other checkpoint')}: {some(report.skipped, 3)}"
        say(f"  skipped {others}. --recursive checks them all.")


@click.command()
@path_argument("folder")
@click.option("--keep", type=click.IntRange(min=1), help="Keep this many of the latest steps.")
@click.option("--every", type=click.IntRange(min=1), help="Also keep the multiples of this step.")
@click.option("--leftovers", is_flag=True, help="Remove what dead writers left.")
@click.option(
    "--min-age",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How long a writer that holds no lock must be idle to count as dead. [default: 3600]",
)
@click.option("--force", "-f", is_flag=True, help="Delete. Without this, only print the plan.")
@json_option
@threads_option
@storage_option
def prune(folder: str, as_json: bool, force: bool, **options: Any) -> int:
    """Delete a folder's old checkpoints, and what unfinished saves left there.

    The checkpoints that stay in the place of others are verified first. A manager's best step
    stays too.
    """
    from bundle.training import pruning

    if options["keep"] is None and (options["every"] or not options["leftovers"]):
        raise click.UsageError("say what to delete: --keep N, --leftovers, or both")
    given = {name: value for name, value in options.items() if value is not None}
    verdicts = pruning.prune(folder, force=force, **given)
    status = 2 if any(verdict.has_failed for verdict in verdicts) else 0
    if as_json:
        rows = [
            (v.is_leftover, {"path": v.path, "delete": v.delete, "reason": v.reason})
            for v in verdicts
        ]
        checkpoints = [row for is_leftover, row in rows if not is_leftover]
        leftovers = [row for is_leftover, row in rows if is_leftover]
        say_json({"done": force, "checkpoints": checkpoints, "leftovers": leftovers})
        return status
    words = ("kept", "deleted") if force else ("keep", "delete")
    say_table((words[verdict.delete], verdict.path, verdict.reason) for verdict in verdicts)
    going = [verdict.is_leftover for verdict in verdicts if verdict.delete]
    count = f"{counted(going.count(False), 'checkpoint')} and {counted(sum(going), 'leftover')}"
    if not going:
        say("nothing to delete")
    else:
        say(f"deleted {count}" if force else f"--force would delete {count}")
    return status
