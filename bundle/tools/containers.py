"""Taking nested state apart into leaves with paths, and putting it together again.

A container is a mapping, a list, a tuple, a dataclass, one of numpy's random generators, or
whatever is registered with JAX as a pytree. `None` is a container without children, as in JAX.
Everything else is a leaf.
"""

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bundle.codec.variants import Variant
from bundle.graph.objects import MAX_DEPTH
from bundle.graph.paths import Path
from bundle.tensor import frameworks

_PLAIN_LEAVES = {np.ndarray, bool, int, float, complex, str, bytes}


class Container(NamedTuple):
    """Children by the names of their edges, and how to make the same container of new children."""

    children: dict[str, Any]
    rebuild: Callable[[list[Any]], Any]


class Tree:
    """Nested state, taken apart. Paths are in breadth-first order, as TensorFlow numbers them."""

    def __init__(self, state: Any) -> None:
        self.leaves: dict[Path, Any] = {}
        self.containers: dict[Path, Container] = {}
        top = _take_apart(state, ())
        if top is None or state is None:
            raise TypeError(
                f"a tree must be a container such as a dict or a list, not {type(state).__name__}"
            )
        self.containers[()] = top
        queue: deque[tuple[Path, tuple[int, ...]]] = deque([((), (id(state),))])
        while queue:
            parent, ancestors = queue.popleft()
            for name, child in self.containers[parent].children.items():
                path = (*parent, name)
                if type(child) in _PLAIN_LEAVES or not (container := _take_apart(child, path)):
                    self.leaves[path] = child
                elif id(child) in ancestors:
                    raise ValueError(f"the tree contains itself at {shown(path)}")
                elif len(path) >= MAX_DEPTH and container.children:
                    raise ValueError(f"the tree is more than {MAX_DEPTH} levels deep")
                else:
                    self.containers[path] = container
                    queue.append((path, (*ancestors, id(child))))

    def add_at_top(self, name: str, leaf: Any) -> None:
        """Add a leaf to what is saved. The state itself is not changed."""
        self.containers[()].children[name] = self.leaves[name,] = leaf

    def paths(self) -> list[Path]:
        """The path of every container and leaf."""
        inner = self.containers.items()
        return [(), *((*path, name) for path, container in inner for name in container.children)]

    def rebuild(self, replacements: Mapping[Path, Any], top: Path = ()) -> Any:
        """The state from `top` down, in new containers, with other values at some paths."""
        made = {**self.leaves, **replacements}
        for path, container in reversed(self.containers.items()):
            if path not in made and path[: len(top)] == top:
                made[path] = container.rebuild([made[*path, name] for name in container.children])
        return made[top]


def shown(path: Path) -> str:
    """A path, for a message."""
    return repr("/".join(path))


def _take_apart(value: Any, path: Path) -> Container | None:
    """A value as a container, or None for a leaf."""
    if value is None:
        return Container({}, lambda children: None)
    if isinstance(value, dict):
        return _named(value.items(), lambda children: _refilled(value, children), path)
    if isinstance(value, list | tuple):
        fields = getattr(value, "_fields", range(len(value)))
        rebuild = getattr(value, "_make", type(value))
        return Container(dict(zip(map(str, fields), value, strict=True)), rebuild)
    if frameworks.is_torch(value) or frameworks.is_jax(value):
        return None
    # JAX comes before the general cases, since only it knows which fields are no state.
    if registered := _as_pytree(value, path):
        return registered
    if isinstance(value, Mapping):
        kind: Any = type(value)
        return _named(value.items(), lambda new: kind(dict(zip(value, new, strict=True))), path)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return None if _is_value(value) else _as_dataclass(value)
    return _as_generator(value, path)


def _is_value(dataclass: Any) -> bool:
    return isinstance(dataclass, Variant) or hasattr(dataclass, "__array__")


def _named(
    items: Iterable[tuple[Any, Any]], rebuild: Callable[[list[Any]], Any], path: Path
) -> Container:
    """A container whose children have keys. An edge's name is text, so integers become that."""
    children: dict[str, Any] = {}
    for key, child in items:
        if not isinstance(key, str):
            if isinstance(key, bool) or not isinstance(key, int | np.integer):
                raise TypeError(
                    f"a tree's keys must be strings or integers, not {key!r} at {shown(path)}"
                )
            key = str(int(key))
        if key in children:
            raise ValueError(f"the keys {key} and {key!r} at {shown(path)} would be saved as one")
        children[key] = child
    return Container(children, rebuild)


def _refilled(original: dict[Any, Any], children: list[Any]) -> dict[Any, Any]:
    # A copy keeps a default factory, and the versions that PyTorch notes on a `state_dict`.
    result = copy.copy(original)
    for key, child in zip(original, children, strict=True):
        result[key] = child
    return result


def _as_pytree(value: Any, path: Path) -> Container | None:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([value]):
        return None
    found, structure = trees.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)

    def name_of(key: Any) -> Any:
        return next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key)

    return _named(((name_of(keys[0]), child) for keys, child in found), structure.unflatten, path)


def _as_dataclass(value: Any) -> Container:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]

    def rebuild(children: list[Any]) -> Any:
        # The constructor may not take every field, and `__post_init__` may change them.
        result = copy.copy(value)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(result, name, child)
        return result

    return Container({name: getattr(value, name) for name in names}, rebuild)


def _as_generator(value: Any, path: Path) -> Container | None:
    """One of numpy's random generators is saved as the dict that is its state."""
    random = sys.modules.get("numpy.random")
    if not random or not isinstance(
        value, random.Generator | random.BitGenerator | random.RandomState
    ):
        return None
    is_legacy = isinstance(value, random.RandomState)
    state = value.get_state(False) if is_legacy else getattr(value, "bit_generator", value).state

    def rebuild(children: list[Any]) -> Any:
        result, restored = copy.deepcopy(value), _refilled(state, children)
        if is_legacy:
            result.set_state(restored)
        else:
            getattr(result, "bit_generator", result).state = restored
        return result

    return _named(state.items(), rebuild, path)
