"""Headless Chromium."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.support.redis import TOOLS

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@asynccontextmanager
async def browser_page(password):
    program = shutil.which("chromium", path=TOOLS) or shutil.which("chromium")
    assert program, "run `scripts/obtain chromium`"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield await browser.new_page(http_credentials={"username": "me", "password": password})
        finally:
            await browser.close()
