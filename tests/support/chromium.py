"""The Chromium on PATH, as a fixture."""

import shutil

import pytest


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop, which other modules' tests need
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=program, args=flags)
