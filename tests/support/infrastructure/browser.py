"""Debian's Chromium, driven by Playwright, with no way out of this machine."""

import contextlib
import shutil

import pytest

_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def running_chromium():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed.")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed.")
    api.expect.set_options(timeout=60_000)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE_FLAGS)
        with contextlib.closing(browser):
            yield browser
