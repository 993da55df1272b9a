"""Reports in headless Chromium, offline and away from their folders."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


def in_a_browser(*runs):
    """A module's marks. Its `runs` are grown first, as they cannot be while Playwright's event loop lives."""
    return [
        pytest.mark.slow,
        pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH"),
        pytest.mark.usefixtures(*runs),
    ]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def visiting(browser, folder):
    """Gives a function that opens a run's report. No page may raise or ask for anything."""
    trouble = []

    def visit(config, place="", width=1100, **options):
        address = shutil.copy(config.output / "report.html", folder / "alone.html").as_uri()
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address + place)
        return page

    try:
        yield visit
    finally:
        for context in browser.contexts:
            context.close()
    assert trouble == []


def open_all(page, levels=(".task", ".rollout", ".prompt")):
    """Each level is built when the one above it opens."""
    for level in levels:
        page.eval_on_selector_all(level, "all => all.forEach(each => { each.open = true })")
        expect(page.locator(f"{level} > .body")).to_have_count(page.locator(level).count())
