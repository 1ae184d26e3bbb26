"""Fuzzes the targets of `fuzz.py` with atheris, which keeps the inputs that reach new code.

    python tests/fuzz_guided.py SECONDS FOLDER [TARGET ...]

FOLDER keeps those inputs for the next run, and one input for each finding. The first byte of an
input is the number of its target.
"""

import importlib
import pkgutil
import random
import resource
import sys
import traceback
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["bundle"]):
    # The library imports its parts when it needs them, which would be too late.
    for part in ("codec", "formats", "graph", "storage", "finding", "reading"):
        package = importlib.import_module(f"bundle.{part}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    import fuzz

LONGEST_INPUT = 1 << 18


def main(seconds, folder, *chosen):
    names, targets = list(fuzz.targets()), list(fuzz.targets().values())
    numbers = [names.index(name) for name in chosen or names]
    corpus, seen = Path(folder, "corpus"), set()
    corpus.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        for index, sample in enumerate(targets[number][0]):
            (corpus / f"sample-{number}-{index}").write_bytes(bytes([number]) + sample)

    def mutate(data, most, seed):
        rng = random.Random(seed)
        if len(data) < 2 or data[0] not in numbers:
            return bytes([rng.choice(numbers), 0])
        # libFuzzer knows the constants that the code compares with, and we know the structure.
        if rng.random() < 0.5:
            return data[:1] + atheris.Mutate(data[1:], most - 1)
        return (data[:1] + targets[data[0]][1](rng, data[1:]))[:most]

    def attempt(data):
        try:
            if data and data[0] in numbers:
                fuzz.run_case(partial(targets[data[0]][2], data[1:]))
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{Path(last.filename).stem}-{last.lineno}") not in seen:
                seen.add(place)
                Path(folder, f"finding-{place}").write_bytes(data)
                print(f"{names[data[0]]}: {traceback.format_exc(limit=-4)}", flush=True)

    resource.setrlimit(resource.RLIMIT_AS, (fuzz.MEMORY_CAP, fuzz.MEMORY_CAP))
    flags = {
        "max_total_time": seconds,
        "max_len": LONGEST_INPUT,
        "timeout": 60,
        "artifact_prefix": f"{folder}/finding-",
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
