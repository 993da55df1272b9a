"""The report of a run with agents."""

from playwright.sync_api import expect

from support.browsing import in_a_browser, open_all
from support.repositories import FIX, needs_bubblewrap

pytestmark = [*in_a_browser("agents"), needs_bubblewrap]


def test_an_episode_shows_its_turns_and_patch(agents, visit):
    page = visit(agents)
    page.select_option("#filter-family", "bash")
    open_all(page)
    solved = page.locator(".rollout", has_text=FIX)
    titles = ["Model", "Environment", "Model", "Patch", "Result"]
    expect(solved.locator("> .body > .block > h5")).to_have_text(titles)
    expect(solved.locator(".added").last).to_contain_text("return a + b")


def test_an_agents_count_marks_the_episode_that_failed(agents, visit):
    page = visit(agents)
    page.locator('a[href$="agent:outcome:wrong"]').click()
    open_all(page)
    expect(page.locator(".task")).to_have_count(1)
    expect(page.locator(".rollout:has(.counted) > .body")).to_contain_text("The patch is empty.")
