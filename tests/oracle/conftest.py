"""This suite needs TensorFlow, and a skip in it is a failure."""

from support.no_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
