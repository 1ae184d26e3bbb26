"""Which steps to keep. The manager and `prune` both decide here."""

import math
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Metrics = Mapping[str, float]


class Best(NamedTuple):
    """The metric that ranks steps, and which end of it is good."""

    metric: str
    mode: Literal["min", "max"]

    @classmethod
    def of(cls, given: Any) -> "Best":
        """Check what a caller, or a file, gave."""
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        if not is_pair or not isinstance(given[0], str) or given[1] not in ("min", "max"):
            raise ValueError(f"best must be a metric's name and 'min' or 'max', not {given!r}")
        return cls(*given)

    def among(self, metrics: Mapping[int, Metrics]) -> int | None:
        """The best step, and of equal ones the earliest. A NaN is never best."""
        sign = 1 if self.mode == "min" else -1
        values = {step: found.get(self.metric, math.nan) for step, found in metrics.items()}
        ranked = [(sign * value, step) for step, value in values.items() if not math.isnan(value)]
        return min(ranked)[1] if ranked else None


@dataclass(frozen=True)
class Retention:
    """The last `keep` steps, or all for None; the best; and the multiples of `every`."""

    keep: int | None
    best: Best | None
    every: int | None

    def __post_init__(self) -> None:
        for name, count in ("keep", self.keep), ("every", self.every):
            if count is None:
                continue
            if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
                raise ValueError(f"{name} must be an integer from 1 up, or None, not {count!r}")
            object.__setattr__(self, name, operator.index(count))

    def reasons(
        self, steps: Iterable[int], damaged: Collection[int], metrics: Mapping[int, Metrics]
    ) -> dict[int, str]:
        """Why each step stays, for those that do.

        A damaged step takes nobody's place. It stays, for salvage, until `keep` good ones follow.
        """
        steps = sorted(steps)
        good = [step for step in steps if step not in damaged]
        oldest = good[-self.keep] if self.keep and len(good) >= self.keep else 0
        found = {
            step: "it is damaged, and does not count" if step in damaged else "it is recent"
            for step in steps
            if step >= oldest
        }
        if self.every:
            multiples = (step for step in steps if step % self.every == 0)
            found = dict.fromkeys(multiples, f"its step is a multiple of {self.every}") | found
        if self.best:
            best = self.best.among({step: metrics[step] for step in good if step in metrics})
            if best is not None:
                found[best] = f"it has the best {self.best.metric}"
        return found
