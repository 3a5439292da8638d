"""The live page in Chromium, as a desktop and a phone show it."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.async_api import Page, async_playwright, expect

BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
SCREENS = {
    "desktop": {"viewport": {"width": 1180, "height": 900}},
    "phone": {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"},
}
needs_browser = pytest.mark.skipif(not BROWSER, reason="needs chromium on PATH or in $CHROMIUM")

expect.set_options(timeout=60_000)


@dataclass
class Screens:
    desktop: Page
    phone: Page

    def __iter__(self):
        return iter((self.desktop, self.phone))

    async def show(self, selector, text):
        """Waits until both screens show `text`. A list has an item for each matching element."""
        for page in self:
            await expect(page.locator(selector)).to_contain_text(text, use_inner_text=True)

    async def fit(self, scene):
        """Checks that nothing needs scrolling sideways. $SCREENSHOTS is a folder for pictures."""
        for name, page in zip(SCREENS, self, strict=True):
            if folder := os.environ.get("SCREENSHOTS"):
                await page.screenshot(path=Path(folder, f"{scene}-{name}.png"), full_page=True)
            too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
            assert await page.locator("html, section").evaluate_all(too_wide) == 0, name


@contextlib.asynccontextmanager
async def screens_of(url):
    """No script may fail, and nothing may come from another site or be read as HTML."""
    urls, errors, pages = [], [], []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=BROWSER)
        for screen in SCREENS.values():
            pages.append(page := await browser.new_page(**screen))
            page.set_default_timeout(60_000)
            page.on("request", lambda request: urls.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            await page.goto(url)
        try:
            yield Screens(*pages)
        finally:
            assert not errors
        assert [await page.locator("img").count() for page in pages] == [0, 0]
        await browser.close()
    assert all(each.startswith(url) for each in urls)
