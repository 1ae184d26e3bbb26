"""A manager's folder: which steps it has, and the durable steps of adding one.

    1. clear what dead writers left
    2. write the values into a staging folder
    3. enter the step in the metrics file
    4. commit the checkpoint                                  <- the step can be restored
    5. rewrite the state file, with the steps that stay
    6. delete the others, each index before its data

The files say which steps there are. The state file and the metrics file say only which of them
the manager may delete, so losing either loses no checkpoint.
"""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bundle.errors import CorruptError, UnsupportedError
from bundle.finding.training import TrainingFolder
from bundle.formats import filenames
from bundle.formats.location import Location
from bundle.pb.checkpoint_pb2 import CheckpointState
from bundle.storage.base import Folder
from bundle.tools.leftovers import Leftovers
from bundle.training import ledger
from bundle.training.ledger import Ledger
from bundle.training.retention import Metrics, Retention
from bundle.writing.deleting import delete
from bundle.writing.writer import Writer

_OWN_STEM = re.compile(r"ckpt-(0|[1-9][0-9]{0,18})")


def stem_of(step: int) -> str:
    """The name of a step's checkpoint."""
    return f"ckpt-{step}"


def step_in(stem: str) -> int | None:
    """The step, if a name is exactly what a manager would call it."""
    match = _OWN_STEM.fullmatch(stem)
    return int(match[1]) if match else None


def steps_in(folder: Folder) -> tuple[set[int], set[int]]:
    """The steps that have an index, and those that have only data files."""
    files = [name for name, kind in folder.inventory().items() if kind == "file"]
    indexed = {step_in(name.removesuffix(".index")) for name in files if name.endswith(".index")}
    with_data = {step_in(match["stem"]) for match in map(filenames.SHARD.fullmatch, files) if match}
    whole = {step for step in indexed if step is not None}
    return whole, {step for step in with_data if step is not None} - whole


def last_part(path: str) -> str:
    """The stem in a path that a state file has, from whichever system."""
    return re.split(r"[/\\]", path)[-1]


class Run:
    """A manager's folder as it is at one moment. `notes` gathers what the caller should be told."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self._training = folder, TrainingFolder(folder)
        self.notes: list[str] = []
        self._state_error: CorruptError | None = None
        try:
            self._state = self._training.state() or CheckpointState()
        except CorruptError as error:
            self._state, self._state_error = CheckpointState(), error
        paths = [*self._state.all_model_checkpoint_paths, self._state.model_checkpoint_path]
        self._listed = {step for path in paths if (step := self._step_at(path)) is not None}
        self._recorded_times = self._times(self._state)
        self._listed_stems = set(map(last_part, filter(None, paths)))
        self.whole, headless = steps_in(folder)
        self.lost = headless & self._listed
        """The steps whose save finished, and whose index is gone."""

    def _step_at(self, path: str) -> int | None:
        """The step in this folder that a path in the state file means."""
        step = step_in(last_part(path))
        if step is None or path == stem_of(step):
            return step
        if self._training.elsewhere(path):
            return None
        found = self._training.find(path, self._state.all_model_checkpoint_paths)
        return step if not found or found.folder.identity == self.folder.identity else None

    def ledger(self) -> Ledger:
        """The metrics file. One that is damaged counts as lost."""
        try:
            return Ledger.read(self.folder)
        except CorruptError as error:
            self.notes.append(f"{error} The metrics of earlier steps are lost.")
            return Ledger()

    def clear_leftovers(self, is_writer: bool) -> None:
        """Remove what dead writers left. A manager that saves is the only writer of its names."""
        entered: list[str] = []
        # Without the state file, a lost index could not be told from a save that did not finish.
        with suppress(CorruptError, UnsupportedError):
            entered = [*map(stem_of, Ledger.read(self.folder).steps)] if self._listed else []

        def has_no_writer(stem: str) -> bool:
            return is_writer and (step_in(stem) is not None or stem == ledger.NAME)

        found = Leftovers(self.folder, self._listed_stems, set(entered), has_no_writer).clear()
        self.notes += [f"{self.folder.join(f.name)}: {f.spared}" for f in found if f.is_stuck]

    def add(
        self,
        step: int,
        writer: Writer,
        tensors: Mapping[str, Any],
        metrics: Metrics,
        retention: Retention,
        is_damaged: Mapping[int, bool],
    ) -> None:
        """Save a step, and delete those that it makes needless.

        `is_damaged` has what was found out about steps since the last save.
        """
        book = self._prepare(retention, is_damaged)
        is_replaced = step in book.steps or step in self.whole
        with writer:
            for name, value in tensors.items():
                writer[name] = value
            # While either version may be there, the metrics of neither can be trusted.
            book.steps[step] = None if is_replaced else metrics
            book.write(self.folder)
        self.whole.add(step)
        if is_replaced:
            book.steps[step] = metrics
            book.damaged.discard(step)
            book.write(self.folder)
        kept = self._to_keep(step, book, retention)
        self._training.update(lambda state: self._list(state, step, kept, book), durable=True)
        for old in sorted(book.steps.keys() - kept):
            stem = stem_of(old)
            try:
                delete(Location(self.folder, stem, "v2", (filenames.index(stem),)), durable=True)
            except OSError as error:
                self.notes.append(f"step {old} could not be deleted, and stays for now: {error}")

    def _prepare(self, retention: Retention, is_damaged: Mapping[int, bool]) -> Ledger:
        """Tidy the folder, and bring the metrics file's content up to date with it."""
        book = self.ledger()
        self.clear_leftovers(is_writer=True)
        if self._state_error:
            path = self._training.set_aside(durable=True)
            self.notes.append(f"{self._state_error} It is kept as {path!r}, and written anew.")
        self._training.state_to_update()
        self.whole, headless = steps_in(self.folder)
        own = {step for step in self.whole | headless if self._is_own(step, book)}
        steps = {step: book.steps.get(step) for step in own}
        damaged = {step for step in own if is_damaged.get(step, step in book.damaged)}
        damaged |= headless & own
        return Ledger(steps, damaged, retention.best, retention.every)

    def _is_own(self, step: int, book: Ledger) -> bool:
        """Whether a step may be deleted.

        TensorFlow's manager keeps a checkpoint for good by dropping it from the state file, or by
        giving it a time no later than `last_preserved_timestamp`. Those are left alone.
        """
        state = self._state
        if step in book.steps:
            return True
        if step in self._listed:
            return self._recorded_times.get(step, math.inf) > state.last_preserved_timestamp
        is_managed = bool(state.all_model_checkpoint_timestamps and self._listed)
        return step in self.whole and not (is_managed and step < max(self._listed))

    def _times(self, state: CheckpointState) -> dict[int | None, float]:
        paths, times = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
        return {self._step_at(path): when for path, when in zip(paths, times, strict=False)}

    def _to_keep(self, step: int, book: Ledger, retention: Retention) -> set[int]:
        # Later steps are from before the run went back. They must not push out what it saves now.
        later = {other for other in book.steps if other > step}
        if ahead := sorted(later - book.damaged):
            self.notes.append(
                f"{self.folder.path} has later steps than the one saved, up to {ahead[-1]}. They"
                " are kept until the run passes them, and `restore` gives the latest"
            )
        kept = {*later, *retention.reasons(book.steps.keys() - later, book.damaged, book.metrics)}
        unranked = book.steps.keys() - book.metrics.keys() - book.damaged - kept
        if retention.best and unranked:
            self.notes.append(
                f"the metrics of steps {sorted(unranked)} in {self.folder.path} are not known, so"
                " one of them may be the best. They stay until `tensorbundle prune` deletes them"
            )
            kept |= unranked
        return kept

    def _list(self, state: CheckpointState, step: int, kept: set[int], book: Ledger) -> None:
        """Change a state to list the steps that stay, after whatever else it lists."""
        now = time.time()
        floor = state.last_preserved_timestamp = state.last_preserved_timestamp or now - 1
        # TensorFlow's manager takes over only the paths whose time is after the floor.
        now = max(now, math.nextafter(floor, math.inf))
        paths, times = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
        recorded = dict(zip(paths, [*times, *[floor] * len(paths)], strict=False))
        others = {None, *(self.whole - book.steps.keys())}
        entries = {path: when for path, when in recorded.items() if self._step_at(path) in others}
        earlier = self._times(state) | {step: now}
        # It deletes from the front, and restores the last.
        for own in sorted(kept, key=lambda own: (own not in book.damaged, own)):
            entries[stem_of(own)] = earlier[own] if earlier.get(own, floor) > floor else now
        paths[:], times[:] = entries, entries.values()
        state.model_checkpoint_path = paths[-1]
