"""The report of a run with arms and seeds, which is too large to embed whole."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from rollmill.report import Results
from rollmill.report.figures import read_summary
from support.browsing import in_a_browser
from support.worked_run import rounds

pytestmark = in_a_browser("large")

TASKS = 200
SOLVED = {
    "round0": range(50),
    "round1-a.seed1": range(2, 60),
    "round1-a.seed2": range(1, 55),
    "round1-b.seed1": range(3, 190),
    "round1-b.seed2": range(180),
}


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    return rounds(tmp_path_factory.mktemp("large"), SOLVED, tasks=TASKS)


def listed(page):
    return [int(text.split()[2].rstrip(",")) for text in page.locator(".question").all_text_contents()]


def test_the_tasks_behind_each_comparison_are_as_many_as_it_counted(large, visit):
    page, results = visit(large), Results(large.output)
    expect(page.locator("#sample-note")).to_contain_text("600 of the 1,000")
    expect(page.locator("#accuracy .chart").first).to_contain_text("28.0% mean of 2 seeds")
    counted = {
        f"{each.round}/dev.greedy:{each.against}:{kind}": count
        for each in read_summary(large.output).comparisons
        for kind, count in (("improved", each.improved), ("worsened", each.worsened))
    }
    query = "SELECT case_id, count(*) FROM cases WHERE kind IN ('improved', 'worsened') GROUP BY ALL"
    assert dict(results.sql(query).rows()) == counted
    assert page.locator("#accuracy .note a.count").count() == len(counted) == 6

    page.get_by_role("link", name="140 tasks improved").click()
    held = int(re.search(r"holds (\d+) of the 140 tasks", page.locator("#case").text_content())[1])
    expect(page.locator("#matches")).to_have_text(f"{held} of {held} match")
    assert set(listed(page)) < set(range(50, 190))
    assert len(results.sql(shlex.split(page.locator("#case code").text_content())[2])) == 140


def test_a_task_that_worsened_shows_each_seed_and_leads_to_the_round_before(large, visit):
    page = visit(large, width=340)
    page.locator('a[href$="round1-a/dev.greedy:round0:worsened"]').click()
    expect(page.locator("#case")).to_contain_text(
        "Worsened from round 0 to round 1 (a) (dev, greedy): 2 tasks"
    )
    assert listed(page) == [0, 1]
    expect(page.locator(".task > summary .key")).to_have_text(["100% → 0%", "100% → 50%"])
    page.locator(".task > summary").last.click()
    expect(page.locator(".standing .key")).to_have_text(["100%", "0%", "100%", "0%", "100%"])
    expect(page.locator(".standing code").nth(1)).to_have_text("SELECT -1")
    expect(page.locator(".standing b")).to_have_text("round 1 (a, seed 1), dev, greedy")
    assert page.evaluate("document.documentElement.scrollWidth") == 340

    page.get_by_role("link", name="round 0, dev, greedy", exact=True).click()
    assert listed(page) == [0, 1, 1]
    expect(page.locator(".task[open] .excerpt")).to_have_text(["SELECT -1", "SELECT 1"])
    expect(page.locator(".task > summary").last).to_be_focused()
    page.go_back()
    expect(page.locator(".task[open] .excerpt")).to_have_text(["SELECT -1"])


def test_a_reload_and_back_return_to_the_open_task_among_several(large, visit):
    page = visit(large)
    page.click("#more")
    for at in (0, 3, 9, 25):
        page.locator(".task > summary").nth(at).click()
        page.locator(".task[open] .rollout > summary").last.click()
    last = page.locator(".task").nth(25)
    page.wait_for_function("history.state.open.length === 4 && history.state.open[3][1][1]")
    top = last.bounding_box()["y"]

    def is_as_it_was():
        expect(page.locator(".task[open] .rollout[open]")).to_have_count(4)
        expect(last.locator(".rollout > summary")).to_be_in_viewport()
        assert last.bounding_box()["y"] == pytest.approx(top, abs=2)

    page.reload()
    is_as_it_was()
    page.locator("a.count").first.dispatch_event("click")
    expect(page.locator(".task[open]")).to_have_count(0)
    page.go_back()
    is_as_it_was()


def test_a_link_that_names_no_tree_opens_the_tasks_last(large, visit):
    task_id = Results(large.output).sql("SELECT task_id FROM tasks WHERE gold_sql = 'SELECT 0'").item()
    page = visit(large, f"#tasks?task={task_id}")
    expect(page.locator(".task[open] > summary")).to_contain_text("round 1 (b, seed 2)")
    expect(page.locator(".task[open] > summary")).to_be_in_viewport()
    expect(page.locator("#case")).to_be_empty()
