"""The metrics file, in which a manager notes what the state file has no place for.

    {"version": 1, "best": ["loss", "min"], "every": null,
     "steps": {"100": {"metrics": {"loss": 0.25}}, "200": {"metrics": null, "damaged": true}}}

A step is entered before its checkpoint is committed, and stays until its files are gone. So
whatever a killed manager leaves is known to be its own.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Self

from bundle.errors import CorruptError, UnsupportedError
from bundle.storage.base import Folder
from bundle.storage.staging import Staging
from bundle.training.retention import Best, Metrics, Retention

NAME = "checkpoint.metrics.json"
_VERSION = 1
# A larger file of this name is something else.
_LARGEST = 256 << 20


@dataclass
class Ledger:
    """The content of a metrics file."""

    steps: dict[int, Metrics | None] = field(default_factory=dict)
    """The manager's steps. Their metrics are None where they are not known."""
    damaged: set[int] = field(default_factory=set)
    best: Best | None = None
    every: int | None = None

    @property
    def metrics(self) -> dict[int, Metrics]:
        """The metrics that are known."""
        return {step: metrics for step, metrics in self.steps.items() if metrics is not None}

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """A folder's metrics file, or an empty one if there is none."""
        try:
            file = folder.open(NAME)
        except FileNotFoundError:
            return cls()
        try:
            if file.size > _LARGEST:
                raise ValueError("it is too large to be one")
            content = json.loads(file.read(0, file.size))
            if content["version"] > _VERSION:
                reason = (
                    f"the metrics file has version {content['version']}, and we know {_VERSION}"
                )
                remedy = "Use a newer tensorbundle."
                raise UnsupportedError(reason, file=folder.join(NAME), remedy=remedy)
            return cls._decode(content)
        except EOFError:  # A bucket's object was replaced just now.
            return cls.read(folder)
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            OverflowError,
            RecursionError,
        ) as error:
            reason = f"the metrics file does not parse ({str(error)[:200]})"
            raise CorruptError(reason, kind="bad-metrics", file=folder.join(NAME)) from None

    @classmethod
    def _decode(cls, content: Any) -> Self:
        best = content.get("best")
        rules = Retention(None, None if best is None else Best.of(best), content.get("every"))
        ledger = cls(best=rules.best, every=rules.every)
        for step, entry in content["steps"].items():
            found = entry["metrics"]
            metrics = None if found is None else {name: float(v) for name, v in found.items()}
            ledger.steps[int(step)] = metrics
            if entry.get("damaged"):
                ledger.damaged.add(int(step))
        return ledger

    def _encode(self) -> bytes:
        steps: dict[int, dict[str, Any]] = {}
        for step, metrics in sorted(self.steps.items()):
            steps[step] = {"metrics": metrics and {k: _number(v) for k, v in metrics.items()}}
            if step in self.damaged:
                steps[step]["damaged"] = True
        content = {"version": _VERSION, "best": self.best, "every": self.every, "steps": steps}
        return json.dumps(content, indent=1).encode() + b"\n"

    def write(self, folder: Folder) -> None:
        """Replace a folder's metrics file, in one durable step."""
        with Staging(folder, NAME, durable=True, replaces=NAME) as staging:
            with staging.folder.writing("metrics", durable=True) as sink:
                sink.write(self._encode())
            staging.publish({"metrics": NAME})


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity, so those are written as strings."""
    return value if math.isfinite(value) else json.dumps(value)
