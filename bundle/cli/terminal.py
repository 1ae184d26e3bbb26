"""Putting text on the screen. Whatever comes from a checkpoint stays text there."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bundle.work import Progress


def printable(text: str) -> str:
    """Text with control characters, and bytes that were not UTF-8, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def say(*lines: str) -> None:
    """Print results."""
    sys.stdout.writelines(printable(line) + "\n" for line in lines)


def complain(message: str) -> None:
    """Print an error, a warning or a note."""
    print(f"tensorbundle: {printable(message)}", file=sys.stderr)


def say_json(value: Any) -> None:
    """Print strict JSON, which has no NaN or infinity: those become strings."""
    lenient = json.dumps(value)
    print(json.dumps(json.loads(lenient, parse_constant=str), indent=2))


def say_table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Print aligned columns. Those numbered in `right` are aligned to the right."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    layout = "  ".join(f"{{:{'>' if i in right else '<'}{w}}}" for i, w in enumerate(widths))
    say(*(layout.format(*row).rstrip() for row in table))


def size_text(size: float) -> str:
    """Bytes, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:,.0f} B" if unit == "B" else f"{size:,.1f} {unit}"


def shape_text(shape: Sequence[int | None] | None) -> str:
    """A shape, with `?` for what is unknown."""
    return "?" if shape is None else str(list(shape)).replace("None", "?")


def counted(count: int, noun: str) -> str:
    """A number and its noun."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A callback that draws a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.DownloadColumn(),
        rich.TransferSpeedColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(label)[-40:], total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
