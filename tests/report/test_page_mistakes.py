"""Kinds of mistake, doubted right answers and the list to review, in the browser."""

from playwright.sync_api import expect

from support.browsing import in_a_browser, open_all
from support.marked_run import ANSWERS, OTHER_GOLD

pytestmark = in_a_browser("marked", "arms")


def open_counted(page):
    open_all(page, [".task"])
    page.locator(".rollout:has(.counted) > summary").first.click()
    return page.locator(".rollout[open]")


def test_rounds_stand_side_by_side(arms, visit):
    table = visit(arms).locator("#mistakes table")
    expect(table.locator("th")).to_have_text(
        ["planner", "untrained", "round 0", "round 1 (indep)", "round 1 (collab)"]
    )
    cells = ["wrong calculation", "35 87.5%", "25 62.5%", "23 57.5%", "11 27.5%"]
    expect(table.locator("tbody tr").last.locator("td")).to_have_text(cells)


def test_a_kind_leads_to_its_answers_and_is_explained_there(marked, visit):
    page = visit(marked)
    page.locator('a[href$="round0/dev:planner:wrong_by:wrong_filter_value"]').click()
    expect(page.locator(".question")).to_have_text(["What does item 2 cost?"])
    answer = open_counted(page)
    expect(page.locator(".rollout:has(.counted) .excerpt")).to_have_text(ANSWERS[2][:2])
    expect(answer.locator(".finding")).to_contain_text("tests the right column against another value")
    expect(answer).to_contain_text(OTHER_GOLD)


def test_fragile_and_hard_coded_answers_are_counted_and_stand_beside_the_gold(marked, visit):
    for count in ("fragile 1", "flagged hard_coded 1"):
        page = visit(marked, "#stages?stages=round0/dev")
        expect(page.locator("[data-tree]:visible")).to_contain_text("fragile 1 of 2 probed")
        page.get_by_role("link", name=count).click()
        answer = open_counted(page)
        expect(answer.locator(".beside").first).to_contain_text("SELECT 1.0Gold SQLSELECT price")
        expect(answer).to_contain_text("may be right by luck")


def test_a_disputed_task_opens_with_both_queries_and_both_results(marked, visit):
    page = visit(marked)
    expect(page.locator("#review")).to_contain_text("a list to review, not a filter")
    page.click("#review a.count")
    expect(page.locator(".question")).to_have_text(["What does item 1 cost?"])
    open_all(page, [".task"])
    expect(page.locator(".finding")).to_contain_text("75% of the final answers agree")
    gold = "SELECT price AS golden FROM item WHERE id = 1"
    shown = [ANSWERS[1][0], gold, OTHER_GOLD, "name bolt (1 row)", "golden 2.5 (1 row)"]
    expect(page.locator(".beside pre")).to_have_text(shown)
