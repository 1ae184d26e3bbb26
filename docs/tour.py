"""Saves, lists, loads and verifies a checkpoint, and verifies one that TensorFlow wrote."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import bundle


def command(*arguments: str, folder: str | Path) -> None:
    """Show and run a `tensorbundle` command."""
    print("\n$ tensorbundle", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "bundle", *arguments], cwd=folder, check=True)


with tempfile.TemporaryDirectory() as scratch:
    kernel = np.arange(6, dtype=np.float32).reshape(2, 3)
    bundle.save(f"{scratch}/model", {"dense/kernel": kernel, "step": 7})
    print("saved:", *sorted(path.name for path in Path(scratch).iterdir()))
    command("ls", "model", folder=scratch)
    print("\nloaded:", bundle.load(f"{scratch}/model"))
    command("verify", "model", folder=scratch)
command("verify", "fixtures/saved_model", folder=Path(__file__).resolve().parent.parent)
