"""From a figure of the report to the cases behind it."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from rollmill.report import Results
from support.browsing import in_a_browser, open_all
from support.project import question
from support.worked_run import finish, planner_alone

pytestmark = in_a_browser("worked", "sampled")

HELD = 8
# Each count's text, and what the page says once it is clicked.
CLICK_EVERY_COUNT = """links => links.map(link => {
    link.click();
    const said = document.querySelector("#case p").textContent;
    return [link.textContent, said, document.querySelectorAll(".task").length];
})"""


@pytest.fixture(scope="session")
def sampled(tmp_path_factory):
    """Sixty dull tasks and three rare ones, in a page with room for few."""
    questions = [question(1) | {"question": f"Question {n}?"} for n in range(60)] + [
        question(1) | {"question": "What is the bolt\N{RIGHT SINGLE QUOTATION MARK}s price, in café money?"},
        question(1) | {"question": "Which one's broken?"},
        question(9) | {"question": "What does nothing cost?"},
    ]

    def answer(prompt, seed):
        return "SELECT nope" if "broken" in prompt else "SELECT 2.5" if "café" in prompt else "SELECT 3"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rollmill.report.page.MOST_TASKS", HELD)
        return finish(planner_alone(tmp_path_factory.mktemp("sampled"), answer, questions)[1])


def questions(page):
    return page.locator(".question")


def test_every_count_opens_as_many_cases_as_it_says(worked, visit):
    clicked = visit(worked).eval_on_selector_all("a.count", CLICK_EVERY_COUNT)
    assert len(clicked) > 50
    for text, said, listed in clicked:
        counts = re.findall(r"\d+", said.rpartition("): ")[2])
        assert listed == int(counts[-1]), said
        assert "%" in text or re.findall(r"\d+", text) == counts[:1], said


@pytest.mark.parametrize(
    ("case", "items", "drafts"),
    [
        ("round0/dev:fixer:broken", [5], ["SELECT name FROM item WHERE id = 5"] * 2),
        ("round0/dev:fixer:repaired", [5], ["SELECT price FROM item WHERE id = 5"] * 4),
        ("round0/dev:validator:false_alarms", [5], ["Conclude: incorrect"]),
        ("round0/dev:planner:outcome:no_sql", [4], ["I do not know."]),
    ],
)
def test_a_count_marks_what_it_counted_in_its_tasks(worked, visit, case, items, drafts):
    page = visit(worked, "#stages?stages=round0/dev")
    page.locator(f'a[href$="{case}"]').press("Enter")
    expect(questions(page)).to_have_text([f"What does item {item} cost?" for item in items])
    expect(questions(page)).to_be_in_viewport()
    open_all(page, [".task"])
    expect(page.locator(".rollout:has(.counted) .excerpt")).to_have_text(drafts)


def test_an_inverted_pair_shows_its_sides_together_with_the_differences(worked, visit):
    page = visit(worked)
    page.locator('a[href$="collab:inverted"]').click()
    page.click(".task > summary")
    page.click(".pair:has(.counted) > summary")
    page.reload()
    chosen, rejected = page.locator(".side").all()
    expect(chosen.locator("ins")).to_have_text(["cost", "cost"])  # in the reply and in its SQL
    expect(rejected.locator("del")).to_have_text(["price + 0", "price + 0"])
    expect(chosen).to_contain_text("no such column")
    expect(page.locator(".scores")).to_have_text(["value 1.00 · reward 0.00", "value 0.00 · reward 1.00"])
    expect(page.locator(".pair[open]")).to_contain_text("This set ranks by value.")
    assert chosen.bounding_box()["y"] == rejected.bounding_box()["y"]


def test_ties_count_as_half_in_the_length_bias_and_terms_are_explained(worked, visit):
    page = visit(worked)
    # `price` beats `name` by length, `cost` ties with `name`, and both lose to `price + 0`.
    expect(page.locator(".halved .note").last).to_have_text("longer 1 same length 1 shorter 2")
    expect(page.locator(".halved .figure b").last).to_have_text("37.5%")
    expect(page.locator("#pairs")).to_contain_text("One leaf: the pair would be undone")
    expect(page.locator("[data-tree]:visible")).to_contain_text("can exceed the number of tasks")


def test_a_wrong_result_stands_beside_the_golds_and_its_link_survives_reload_and_back(worked, visit):
    page = visit(worked, permissions=["clipboard-read", "clipboard-write"])
    page.select_option("#stages-tree", "round0/dev")
    page.locator('a[href$="round0/dev:fixer:broken"]').click()
    page.click(".task > summary")
    page.locator(".rollout:has(.counted) > summary").first.press("Enter")
    results = page.locator(".rollout[open] .beside .result")
    expected = ["name cog (1 row)", "golden 7.5 (1 row)"]
    expect(results).to_have_text(expected)
    page.locator(".rollout[open] .copy").click()
    expect(page.locator(".rollout[open] .copy")).to_have_text("Copied")
    expect(page.locator("#case")).to_contain_text("Broken by fixer")
    link = "#" + page.evaluate("navigator.clipboard.readText()").partition("#")[2]
    assert "case=round0/dev:fixer:broken" in link

    page.reload()
    expect(results).to_have_text(expected)
    page.get_by_role("link", name="Show all tasks").click()
    expect(results).to_have_count(0)
    page.select_option("#stages-tree", "round0/train")
    page.go_back()
    expect(results).to_have_text(expected)
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#stages-tree")).to_have_value("round0/dev")
    expect(page.locator("[data-tree]:visible")).to_have_attribute("data-tree", "round0/dev")

    node = visit(worked, link).locator(".rollout[open]")
    expect(node.locator("> summary")).to_be_focused()
    expect(node).to_be_in_viewport()


def test_flagged_and_excluded_tasks_open_with_their_reasons(worked, sampled, visit):
    page = visit(worked)
    page.get_by_role("link", name="excluded gold_error 1").click()
    expect(questions(page)).to_have_text(["What does item 3 cost?"])
    page.click(".task > summary")
    expect(page.locator(".finding")).to_contain_text("Its gold query fails")
    expect(page.locator(".finding")).to_contain_text("no such table: missing")

    page = visit(sampled)
    expect(page.locator("#audit")).to_contain_text("The gold query returns no rows")
    page.get_by_role("link", name="flagged empty_gold 1").click()
    expect(questions(page)).to_have_text(["What does nothing cost?"])
    page.click(".task > summary")
    expect(page.locator(".finding")).to_contain_text("The gold query returns no rows")


def test_search_takes_words_in_any_order_and_leaves_the_task_open(sampled, visit):
    page = visit(sampled)
    page.fill("#search", "CAFE bolt's")
    page.click(".task > summary")
    page.click(".rollout > summary")
    page.fill("#search", "money  what")
    expect(questions(page)).to_have_count(1)
    expect(page.locator(".rollout > .body")).to_be_visible()
    page.fill("#search", "broken one\N{RIGHT SINGLE QUOTATION MARK}s")
    expect(questions(page)).to_have_text(["Which one's broken?"])
    page.fill("#search", '"broken one"')
    expect(questions(page)).to_have_count(0)


def test_the_sample_keeps_rare_tasks_and_gives_the_command_for_the_rest(sampled, visit):
    page = visit(sampled)
    expect(page.locator("#sample-note")).to_contain_text(f"{HELD} of the 63")
    page.get_by_role("link", name="error 1").click()
    expect(questions(page)).to_have_text(["Which one's broken?"])
    expect(page.locator("#case code")).to_have_count(0)

    page.get_by_role("link", name="wrong result 61").click()
    expect(page.locator("#case")).to_contain_text(f"holds {questions(page).count()} of the 61 tasks")
    program, command, query, *_ = shlex.split(page.locator("#case code").text_content())
    results = Results(sampled.output)
    wrong = results.sql("SELECT task_id FROM grades WHERE outcome = 'wrong'")["task_id"]
    assert (program, command, sorted(results.sql(query)["task_id"])) == ("rollmill", "sql", sorted(wrong))

    page = visit(sampled, "#tasks?task=absent&of=round0/dev&case=constructor")
    expect(page.locator("#case")).to_contain_text("no such count")
    expect(page.locator("#case")).to_contain_text("rollmill show absent --tree round0/dev")
