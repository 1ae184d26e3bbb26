"""Loading a checkpoint into the structure of a template.

Leaves are matched with tensors by path, and all that does not fit is known before a value is read.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bundle.errors import warn
from bundle.formats.damage import Damage
from bundle.graph import paths
from bundle.graph.objects import follow
from bundle.graph.paths import Path
from bundle.reading.view import View
from bundle.tensor import frameworks
from bundle.tensor.records import Record
from bundle.tools import nesting
from bundle.tools.containers import Tree, shown
from bundle.tools.leaves import Leaf
from bundle.work import Meter, Progress

# A warm start may leave out thousands of leaves on purpose, so its warning names only a few.
_MOST_IN_A_WARNING = 20


class Template:
    """State whose structure and leaf types a checkpoint's values are to take."""

    def __init__(self, like: Any, strict: bool, in_place: bool) -> None:
        self.tree, self.strict, self.in_place = Tree(like), strict, in_place
        self.leaves = {path: Leaf("/".join(path), v) for path, v in self.tree.leaves.items()}
        self.fillable = {path for path in self.leaves if in_place and self._can_fill(path)}
        """The leaves that are changed, and not replaced."""

    def _can_fill(self, path: Path) -> bool:
        leaf = self.leaves[path]
        if frameworks.is_torch(leaf.value):
            return not leaf.value.is_meta
        if not isinstance(leaf.value, np.ndarray) or not leaf.type.width:
            return False
        if not leaf.value.flags.writeable:
            raise ValueError(f"the array {shown(path)} is read-only, so it cannot be filled")
        return True

    def load(self, view: View, progress: Progress | None) -> Any:
        """The state, with the values of an open checkpoint."""
        return _Load(self, view).run(progress)


class _Load:
    """One template and one checkpoint."""

    def __init__(self, template: Template, view: View) -> None:
        self._template, self._view, self._leaves = template, view, template.leaves
        self._records = {view.name_of(record.name): record for record in view.scan()}
        self._places = nesting.paths_of(self._records, view)
        self._matched: dict[Path, Record] = {}
        self._late: dict[Path, dict[str, Path]] = {}
        """For each PyTorch optimizer's state, the tensors that the template has no leaves for."""
        self._problems: list[str] = []

    def run(self, progress: Progress | None) -> Any:
        self._match()
        self._refuse_problems()
        late = [self._records[name] for places in self._late.values() for name in places]
        self._view.reader.hold([*self._matched.values(), *late])
        values = self._convert_scalars()
        self._refuse_problems()
        if self._problems:
            warn(self._summary("fits the template only in part", _MOST_IN_A_WARNING))

        rest = {path: record for path, record in self._matched.items() if path not in values}
        # Two leaves may have the same tensor, if the object graph has two routes to it.
        records = list({record.name: record for record in (*rest.values(), *late)}.values())
        if self._template.fillable and not self._template.strict:
            # What damage left in an array could otherwise pass for the template's own value when
            # the caller goes on to an older checkpoint that lacks it.
            damage = Damage()
            self._view.reader.check(records, damage)
            self._view.reader.raise_for(damage)
        meter = Meter(progress, lambda: sum(record.nbytes for record in records))
        direct = self._destinations(rest)
        into = {rest[path].name: array for path, array in direct.items()}
        arrays = self._view.reader.load(records, meter, into)
        meter.finish()

        taken = set(into)
        for path, record in rest.items():
            array = arrays[record.name]
            if path not in direct:
                array = self._leaves[path].convert(array.copy() if record.name in taken else array)
                taken.add(record.name)
            values[path] = array
        made = {path: self._as_leaf(path, value, path in direct) for path, value in values.items()}
        return self._template.tree.rebuild(made | self._late_state(arrays, made))

    # Matching

    def _match(self) -> None:
        unused = dict(self._places)
        for path, name in self._names_of_leaves():
            if name is None:
                self._problems.append(f"{shown(path)} is missing from the checkpoint")
                continue
            unused.pop(name, None)
            if reason := self._leaves[path].misfit(self._records[name]):
                self._problems.append(f"{shown(path)} {reason}")
            else:
                self._matched[path] = self._records[name]
        optimizers = _optimizer_states(self._template.tree)
        # In the order of storage, which is the order that the saved state had.
        for name in sorted(unused, key=lambda name: [e[:2] for e in self._records[name].entries]):
            place = unused[name]
            if state := next((s for s in optimizers if self._is_late(place, s)), None):
                self._late.setdefault(state, {})[name] = place[len(state) :]
            elif place != (paths.SAVE_COUNTER,):
                self._problems.append(f"{shown(place)} is extra: the template lacks it")

    def _names_of_leaves(self) -> Iterable[tuple[Path, str | None]]:
        """The tensor for each leaf: by its place, by any route in the graph, or by its name."""
        by_place: dict[Path, list[str]] = defaultdict(list)
        by_text: dict[str, list[str]] = defaultdict(list)
        for stored, place in self._places.items():
            by_place[place].append(stored)
            by_text["/".join(place)].append(stored)
        found = {path: _only(by_place.get(path)) or self._by_route(path) for path in self._leaves}
        # The text "a/b" may be one key or two, so it never takes a tensor from a better match.
        taken = set(found.values())
        for path, name in found.items():
            if name is None and (name := _only(by_text.get("/".join(path)))) in taken:
                name = None
            taken.add(name)
            yield path, name

    def _by_route(self, path: Path) -> str | None:
        graph = self._view.model.object_graph
        node = follow(graph.root, path) if graph else None
        for attribute in node.attributes if node else ():
            is_chosen = attribute.name == paths.VARIABLE and self._view.wants(attribute.key)
            if is_chosen and (name := self._view.name_of(attribute.key)) in self._places:
                return name
        return None

    def _is_late(self, place: Path, state: Path) -> bool:
        """Whether a tensor is state of a parameter for which the template's optimizer has none."""
        if place[: len(state)] != state or len(place) < len(state) + 2:
            return False
        return place[len(state)] not in self._template.tree.containers[state].children

    def _refuse_problems(self) -> None:
        if self._problems and self._template.strict:
            summary = self._summary("does not fit the template", len(self._problems))
            raise ValueError(f"{summary}\nWith strict=False, the rest is loaded.")

    def _summary(self, verdict: str, limit: int) -> str:
        lines = self._problems[:limit]
        if len(self._problems) > limit:
            lines.append(f"and {len(self._problems) - limit:,} more, which strict=True lists")
        return "\n  ".join([f"{self._view.reader.location.prefix} {verdict}:", *lines])

    # Reading

    def _convert_scalars(self) -> dict[Path, Any]:
        """Whether a scalar fits another type depends on its value, so these are read first."""
        scalars = {
            path: record
            for path, record in self._matched.items()
            if not record.shape and not self._leaves[path].takes_as_it_is(record)
        }
        arrays = self._view.reader.load({r.name: r for r in scalars.values()}.values())
        values = {}
        for path, record in scalars.items():
            try:
                values[path] = self._leaves[path].convert(arrays[record.name])
            except ValueError as error:
                self._problems.append(f"{shown(path)} {error}")
                del self._matched[path]
        return values

    def _destinations(self, wanted: dict[Path, Record]) -> dict[Path, NDArray[Any]]:
        """The arrays that tensors are read straight into, at most one for each tensor."""
        found: dict[Path, NDArray[Any]] = {}
        own: dict[Path, NDArray[Any]] = {}
        for path in {record.name: path for path, record in wanted.items()}.values():
            leaf = self._leaves[path]
            if not leaf.takes_as_it_is(wanted[path]):
                continue
            if path in self._template.fillable:
                memory = frameworks.memory_of(leaf.value)
                if memory is not None and memory.dtype == leaf.type.dtype:
                    own[path] = memory
            elif frameworks.is_jax(leaf.value) or frameworks.is_jax_shape(leaf.value):
                found[path] = frameworks.aligned(leaf.shape, leaf.type.dtype)
        return found | _apart(own)

    def _as_leaf(self, path: Path, values: Any, is_read_directly: bool) -> Any:
        leaf, name = self._leaves[path], "/".join(path)
        if path not in self._template.fillable:
            return leaf.wrap(name, values)
        if frameworks.is_torch(leaf.value):
            frameworks.fill_torch(name, leaf.value, None if is_read_directly else values)
        elif not is_read_directly:
            leaf.value[...] = values
        return leaf.value

    def _late_state(
        self, arrays: dict[str, NDArray[Any]], made: dict[Path, Any]
    ) -> dict[Path, Any]:
        """Each optimizer's state, with that of the parameters for which the template has none."""
        states = {}
        for state, places in self._late.items():
            values = {
                name: _as_optimizer_value(name, arrays[self._records[name].name]) for name in places
            }
            by_parameter: dict[str, dict[str, Path]] = defaultdict(dict)
            for name, place in places.items():
                by_parameter[place[0]][name] = place[1:]
            states[state] = self._template.tree.rebuild(made, state) | {
                int(key) if key.isdecimal() else key: nesting.nest(inner, values)
                for key, inner in by_parameter.items()
            }
        return states


def _only(names: list[str] | None) -> str | None:
    return names[0] if names and len(names) == 1 else None


def _optimizer_states(tree: Tree) -> list[Path]:
    """The paths of the `state` in PyTorch optimizers' `state_dict`s.

    An optimizer makes its state at its first step. So a new one, which is the only template that a
    restarted program has, lacks those leaves.
    """
    return [
        (*path, "state")
        for path, container in tree.containers.items()
        if "param_groups" in container.children
        and isinstance(container.children.get("state"), dict)
    ]


def _as_optimizer_value(name: str, array: NDArray[Any]) -> Any:
    """PyTorch's optimizers keep tensors of floats, and count in Python's integers."""
    if not array.shape and array.dtype == np.int64:
        return array.item()
    return frameworks.convert(name, array, "torch" if frameworks.is_in_use("torch") else "numpy")


def _apart(arrays: dict[Path, NDArray[Any]]) -> dict[Path, NDArray[Any]]:
    """Those contiguous arrays that share no memory with each other.

    Checksums are taken of the values where they land, so two tensors that were read into tied
    weights at once could both seem damaged.
    """
    found, end = {}, 0
    contiguous = [(a.ctypes.data, path) for path, a in arrays.items() if a.flags.c_contiguous]
    for start, path in sorted(contiguous):
        if start >= end:
            found[path], end = arrays[path], start + arrays[path].nbytes
    return found
