"""A headless Chromium, for the pages that detsan writes."""

import os
import shutil
from contextlib import contextmanager

import pytest

_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --window-size=1300,1500""".split()


@contextmanager
def opened(page):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in _FLAGS + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get(page.as_uri())
        yield browser
        # The page's own policy blocks any request that it makes, and Chromium logs that.
        assert browser.get_log("browser") == []


def visible(browser, selector):
    return [e for e in browser.find_elements("css selector", selector) if e.is_displayed()]
