"""Hooks for the run under Wine: a test that asks for what is not there is skipped, with the reason.

Only a test's own request counts. If the library itself reaches for POSIX, the test fails.
"""

import os
import signal
import sys
import traceback
from pathlib import Path

import pytest

LIBRARY = Path(__file__).parents[2] / "bundle"

# On Windows, dask's cluster waits for the clock to give one time twice, and Wine's never does.
sys.modules["distributed"] = None


def lacking(error):
    """The module or the system call that a test has failed to find, if that is the error."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(LIBRARY in Path(frame.filename).parents for frame in frames):
        return None
    if isinstance(error, AttributeError) and (error.obj is os or error.obj is signal):
        return f"{error.obj.__name__}.{error.name}"
    for cause in (error, error.__cause__):
        if isinstance(cause, ModuleNotFoundError) and not cause.name.startswith("bundle"):
            return cause.name
    return None


def skip_if_lacking(report, path, error):
    if report.failed and error and (name := lacking(error)):
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"there is no {name} here")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return skip_if_lacking((yield), item.path, call.excinfo and call.excinfo.value)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # pytest wraps the error of a module that fails to import.
    error = report.call.excinfo and report.call.excinfo.value
    return skip_if_lacking(report, collector.path, error and (error.__cause__ or error))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    value = yield
    if fixturedef.argname in ("s3", "gcs"):
        pytest.skip("the emulators of clouds take minutes for a test under Wine")
    return value
