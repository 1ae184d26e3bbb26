"""This suite needs Keras 3, PyTorch and JAX but not TensorFlow, and a skip in it is a failure.

TensorFlow's part is played by the Python in `ORACLE_PYTHON`, in a process of its own.
"""

import os
import subprocess
from pathlib import Path

import pytest
from support.checkpoints import ROOT
from support.no_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

os.environ.setdefault("KERAS_BACKEND", "jax")
ORACLE = os.environ.get("ORACLE_PYTHON", ROOT / ".venv-oracle/bin/python")


@pytest.fixture(scope="session")
def oracle():
    """Runs Python with TensorFlow."""
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3"}
    return lambda *arguments: subprocess.run([ORACLE, *arguments], env=environment, check=True)


@pytest.fixture(scope="session")
def saved(oracle, tmp_path_factory):
    """The folder of what tf-keras wrote. `KERAS2_MODELS` names one that several runs share."""
    folder = Path(os.environ.get("KERAS2_MODELS") or tmp_path_factory.mktemp("keras2"))
    if not (folder / "done").exists():
        oracle(Path(__file__).with_name("keras_models.py"), folder)
    return folder
