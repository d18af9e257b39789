"""Headless Chromium, which can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 60_000  # only a failing test waits this long
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        is_root = os.geteuid() == 0  # Chromium's sandbox does not start as root
        browser = playwright.chromium.launch(
            executable_path=path, args=_FLAGS, chromium_sandbox=not is_root
        )
        yield browser
        browser.close()
