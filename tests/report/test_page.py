"""The report in headless Chromium, offline and away from its folder."""

import contextlib
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from rollmill.report import Results
from rollmill.report.browser import MOST_STORIES, TEXT_CHARACTERS
from support.project import CHECKOUT, question
from support.repositories import FIX, needs_bubblewrap
from support.worked_run import MARKUP, finish, planner_alone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH"),
]
expect.set_options(timeout=30_000)


@pytest.fixture
def visit(tmp_path):
    """Playwright keeps an event loop running, so it must not outlive the test."""
    trouble = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def opened(config, width=1100, **options):
            address = shutil.copy(config.output / "report.html", tmp_path / "alone.html").as_uri()
            page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
            page.on("pageerror", trouble.append)
            page.on("request", lambda request: request.url == address or trouble.append(request.url))
            page.goto(address)
            return page

        with contextlib.closing(browser):
            yield opened
    assert trouble == []


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    questions = [question(1) | {"question": f"Question {n}?"} for n in range(MOST_STORIES + 50)]
    return finish(planner_alone(tmp_path_factory.mktemp("large"), lambda *_: "SELECT 2.5", questions)[1])


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    reply, stage = "x" * (TEXT_CHARACTERS + 1234), {"max_tokens": TEXT_CHARACTERS}
    return finish(
        planner_alone(tmp_path_factory.mktemp("wordy"), lambda *_: reply, [question(1)], stage=stage)[1]
    )


def open_all(page):
    """Each level is built when the one above it opens."""
    for level in (".story", ".rollout", ".prompt"):
        page.eval_on_selector_all(level, "all => all.forEach(each => { each.open = true })")
        expect(page.locator(f"{level} > .body")).to_have_count(page.locator(level).count())


def test_it_opens_with_the_answer_and_draws_it_to_scale(arms, visit):
    page = visit(arms)
    expect(page.locator("h1")).to_have_text("Round 1 (collab) helped.")
    chart = page.locator("#accuracy .chart").first
    expect(chart.locator(".figure b")).to_have_text(["12.5%", "37.5%", "42.5%", "72.5%"])
    track, dot = (chart.locator(part).last.bounding_box() for part in (".ruled", ".dot"))
    expect(chart.locator(".ticks span").last).to_have_text("100%")
    assert (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"] == pytest.approx(0.725, abs=0.005)
    expect(page.locator("#accuracy .chart").last).to_contain_text("cannot tell")


def test_the_charts_follow_the_chosen_rollouts(worked, visit):
    page = visit(worked)
    page.select_option("#stages-tree", "round0/dev")
    panel = page.locator("[data-tree]:visible")
    for phrase in (
        "1 false alarm on 3 right drafts",
        "Repaired 4 of 4 wrong drafts",
        "error 2",
        "By difficulty",
    ):
        expect(panel).to_contain_text(phrase)
    for heading in ("Pair yield", "Length bias", "The audit", "Tokens spent"):
        expect(page.get_by_role("heading", name=heading)).to_be_visible()


def test_tasks_are_filtered_searched_and_opened(worked, visit):
    page = visit(worked)
    stories = page.locator(".story")
    expect(stories).to_have_count(6)
    page.fill("#search", "ITEM 4")
    expect(stories).to_have_count(2)
    page.select_option("#filter-difficulty", "simple")
    expect(stories).to_have_count(0)
    page.fill("#search", "")
    page.select_option("#filter-difficulty", "")
    page.select_option("#filter-result", "made pairs")
    stories.locator("summary").click()
    rollout = page.locator(".rollout", has_text="SELECT name FROM item").filter(has_text="planner")
    rollout.locator("summary").click()
    rollout.get_by_text("Prompt").click()
    for phrase in (
        "CREATE TABLE item",
        "```sql",
        "bolt",
        "reward 0.00 · value 0.00",
        "indep: ",
        "chosen over",
    ):
        expect(rollout).to_contain_text(phrase)
    prompt = Results(worked.output).sql(
        "FROM prompt_texts WHERE stage = 'planner' AND text LIKE '%item 1 cost%'"
    )
    assert rollout.locator(".prompt pre").text_content() == prompt["messages"][0][0]["content"]


def test_markup_stays_text_and_nothing_overflows_a_phone(worked, visit):
    page = visit(worked, width=340, color_scheme="dark")
    open_all(page)
    assert MARKUP in page.locator(".rollout .body").first.text_content()
    assert MARKUP in page.locator("#stages").text_content()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 25, 29)"


@needs_bubblewrap
def test_an_episode_shows_its_turns_and_patch(agents, visit):
    page = visit(agents)
    page.select_option("#filter-family", "bash")
    open_all(page)
    solved = page.locator(".rollout", has_text=FIX)
    titles = ["Model", "Environment", "Model", "Patch", "Result"]
    expect(solved.locator("> .body > .block > h5")).to_have_text(titles)
    expect(solved.locator(".added").last).to_contain_text("return a + b")


def test_a_large_run_embeds_a_stated_sample_and_long_text_says_what_is_left_out(large, wordy, visit):
    page = visit(large)
    expect(page.locator("#sample-note")).to_contain_text(f"{MOST_STORIES} of the {MOST_STORIES + 50}")
    page.click("#more")
    expect(page.locator(".story")).to_have_count(40)
    page = visit(wordy)
    open_all(page)
    expect(page.locator(".rollout")).to_contain_text("1,234 characters left out")


def test_the_readmes_picture_can_be_retaken(arms, tmp_path):
    script, picture = CHECKOUT / "docs/images/retake_report.py", tmp_path / "report.png"
    subprocess.run([sys.executable, script, arms.output, "--out", picture], check=True)
    assert picture.read_bytes().startswith(b"\x89PNG")
