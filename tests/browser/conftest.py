"""This suite needs Chromium and its driver on the path, and a skip in it is a failure."""

import os
import shutil

import pytest
from selenium import webdriver
from support.no_skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --window-size=1280,1000"""


@pytest.fixture(scope="session")
def browser():
    # Without these paths, Selenium would try to download a browser.
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
