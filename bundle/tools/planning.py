"""Which tensors a conversion keeps, and under which names."""

import re
from collections.abc import Collection, Iterable, Mapping

from bundle.errors import some
from bundle.globs import Globs, Matcher
from bundle.graph import paths
from bundle.graph.roles import is_tf1_optimizer_state
from bundle.reading.reader import Reader

NAMINGS = ("key", "path", "variable")

Renames = Mapping[str, str] | Iterable[tuple[str, str]]


class Naming:
    """The options of `convert` that choose and rename."""

    def __init__(
        self, include: Globs, exclude: Globs, strip_optimizer: bool, rename: Renames, names: str
    ) -> None:
        if names not in NAMINGS:
            raise ValueError(f"names must be one of {some(NAMINGS)}, not {names!r}")
        self.include, self.exclude = Matcher(include), Matcher(exclude)
        self._strip_optimizer, self._names = strip_optimizer, names
        self._renames = []
        for pair in rename.items() if isinstance(rename, Mapping) else rename:
            if isinstance(pair, str):
                raise TypeError(f"rename takes a dict or a list of pairs, not {rename!r}")
            pattern, replacement = pair
            try:
                self._renames.append((re.compile(pattern), replacement))
                re.sub(pattern, replacement, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"cannot rename {pattern!r} to {replacement!r}: {error}") from None

    def wants(self, *names: str) -> bool:
        """Whether the globs keep a tensor that has these names."""
        return self.include.admits(*names) and not self.exclude.matches(*names)

    def targets(
        self, keys: Collection[str], reader: Reader | None, notes: list[str]
    ) -> dict[str, str]:
        """The new name of each tensor that is kept."""
        sources: dict[str, str] = {}
        unused = {pattern for pattern, _ in self._renames}
        for key in keys:
            name = self._base_name(key, reader)
            if not self.wants(key, name):
                continue
            if self._strip_optimizer and _is_optimizer_state(key, reader, keys):
                continue
            for pattern, replacement in self._renames:
                name, count = pattern.subn(replacement, name)
                if count:
                    unused.discard(pattern)
            if not name or name == paths.GRAPH_KEY:
                raise ValueError(f"{key!r} would be called {name!r}, which no tensor can be")
            if sources.setdefault(name, key) != key:
                raise ValueError(
                    f"{sources[name]!r} and {key!r} would both be called {name!r}."
                    " Use --exclude for one of them, or other --names or --rename"
                )
        if keys and not sources:
            raise ValueError("these options leave no tensor to write")
        notes += [f"no name matches {pattern.pattern!r}" for pattern in unused]
        return {key: name for name, key in sources.items()}

    def _base_name(self, key: str, reader: Reader | None) -> str:
        role = reader.roles.get(key) if reader and self._names != "key" else None
        if role is None:
            return key
        spelled = paths.split_key(key)
        # An object other than a variable may have several tensors.
        if spelled and spelled[1] != paths.VARIABLE:
            return "/".join((*role.path, spelled[1]))
        return (self._names == "variable" and role.variable_name) or "/".join(role.path) or key


def _is_optimizer_state(key: str, reader: Reader | None, keys: Collection[str]) -> bool:
    if reader:
        return reader.is_optimizer_state(key)
    return is_tf1_optimizer_state(key, keys.__contains__)
