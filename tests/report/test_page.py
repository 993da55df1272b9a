"""The report's figures and tasks, for each kind of run."""

import json
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from rollmill.report import Results
from rollmill.report.page import TEXT_CHARACTERS, write_report
from support.browsing import in_a_browser, open_all
from support.project import CHECKOUT, Project, question, served
from support.scripted_server import ScriptedServer
from support.worked_run import MARKUP

pytestmark = in_a_browser("worked", "arms", "own", "selected")

OWN = """
from dataclasses import replace

from rollmill import Environment


class Sums(Environment):
    def audit(self, tasks):
        marks = {"Impossible?": {"excluded": "unfair: <b>nobody</b> knows"}, "2 + 2?": {"flags": ["easy"]}}
        return [replace(task, **marks.get(task.question, {})) for task in tasks]

    def extract(self, reply):
        return reply[-1]

    def score(self, task, answer):
        return float(answer == task.target["answer"])
"""


@pytest.fixture(scope="session")
def own(tmp_path_factory):
    """A user's environment, whose model gives one right answer and one wrong one at great length."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "sums.py").write_text(OWN)
    (folder / "ask.jinja").write_text("{{ question }}")
    stage = {"name": "solver", "model": "m", "prompt": "ask.jinja", "environment": "sums", "k": 2}
    with ScriptedServer(
        lambda *asked: "x" * (TEXT_CHARACTERS + 1233) + "5" if asked[2] % 2 else "4"
    ) as server:
        project = Project(
            folder,
            train=0,
            data=[{"split": "dev", "path": "dev.jsonl"}],
            environments={"sums": {"class": "sums.py:Sums"}},
            models={"m": served(server)},
            stages=[stage | {"max_tokens": TEXT_CHARACTERS}],
        )
        project.write_questions(
            "dev", [{"question": each, "answer": "4"} for each in ("2 + 2?", "Impossible?")]
        )
        return project.grow("all")


@pytest.fixture(scope="session")
def selected(tmp_path_factory):
    """The vote is wrong in both tasks. The selector rescues one, and babbles at the other."""
    folder = tmp_path_factory.mktemp("selected")
    rows = (
        {"task_id": name, "replies": ["SELECT 0", "SELECT 0", "SELECT 2.5"]} for name in ("found", "lost")
    )
    (folder / "old.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def reply(model, prompt, seed):
        return "Hmm." if "lost?" in prompt else "1" if "Candidate 1:\nSELECT 2.5" in prompt else "2"

    with ScriptedServer(reply) as server:
        project = Project(
            folder,
            train=0,
            dev=1,
            models={"old": {"engine": "replay", "path": "old.jsonl"}, "m": served(server)},
            stages=[
                {"name": "planner", "model": "old", "prompt": "planner", "k": 3},
                {"name": "selector", "model": "m", "prompt": "selector", "output": "choice"},
            ],
        )
        asked = [question(1) | {"task_id": name, "question": f"Is it {name}?"} for name in ("found", "lost")]
        project.write_questions("dev", asked)
        return project.grow("all")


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
    why = "their share of right ones is not the funnel"
    assert why not in panel.text_content()  # here they agree
    assert why in page.locator('[data-tree="round0/train"]').text_content()
    for heading in ("Pair yield", "Length bias", "The audit", "Tokens spent"):
        expect(page.get_by_role("heading", name=heading)).to_be_visible()


def test_tasks_are_filtered_searched_and_opened(worked, visit):
    page = visit(worked)
    tasks = page.locator(".task")
    expect(tasks).to_have_count(7)
    page.fill("#search", '"ITEM 4"')
    expect(tasks).to_have_count(2)
    page.select_option("#filter-difficulty", "simple")
    expect(tasks).to_have_count(0)
    page.fill("#search", "")
    page.select_option("#filter-difficulty", "")
    page.select_option("#filter-result", "made pairs")
    tasks.locator("summary").click()
    rollout = page.locator(".rollout", has_text="SELECT name FROM item").filter(has_text="planner")
    rollout.locator("> summary").click()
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
    assert rollout.locator(".prompt pre").text_content() == prompt["text"][0]


def test_markup_stays_text_and_nothing_overflows_a_phone(worked, visit):
    page = visit(worked, width=340, color_scheme="dark")
    open_all(page, (".task", ".rollout", ".prompt", ".pair"))
    assert MARKUP in page.locator(".pair .body").first.text_content()
    assert MARKUP in page.locator(".rollout .body").first.text_content()
    assert MARKUP in page.locator("#stages").text_content()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 25, 29)"


def test_a_count_of_one_round_and_arm_opens_that_rounds_tasks(arms, visit):
    page = visit(arms)
    page.select_option("#stages-tree", "round1-indep/dev.greedy")
    page.get_by_role("link", name="wrong result 23").click()
    expect(page.locator("#case")).to_contain_text("(round 1 (indep), dev, greedy): 23 samples in 23 tasks")
    page.click("#more")
    numbers = {int(text.split()[2].rstrip(",")) for text in page.locator(".question").all_text_contents()}
    assert numbers == set(range(40)) - set(range(2, 19))
    expect(page.locator(".task > summary").nth(20)).to_be_focused()
    expect(page.locator("#more")).to_be_hidden()


def test_a_users_environment_shows_its_target_its_marks_and_what_a_long_text_lost(own, visit):
    page = visit(own)
    open_all(page)
    wrong = page.locator(".rollout", has_text="wrong result")
    expect(wrong.locator(".beside").first.locator("h5, pre")).to_have_text(
        ["Answer", "5", "Target", '{"answer":"4"}']
    )
    expect(wrong).to_contain_text("1,234 characters left out")
    expect(page.locator(".finding").first).to_contain_text("Flagged easy. Your own environment")
    page.select_option("#filter-flag", "easy")
    expect(page.locator(".question")).to_have_text(["2 + 2?"])
    page.get_by_role("link", name="excluded unfair 1").click()
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Show all tasks")).to_be_focused()
    open_all(page)
    expect(page.locator(".finding")).to_contain_text("<b>nobody</b> knows")


def test_a_note_shows_code_as_code_and_markup_as_text(own, visit, tmp_path):
    config = own.model_copy(update={"output": shutil.copytree(own.output, tmp_path / "results")})
    summary = json.loads((path := config.output / "summary.json").read_text())
    summary["notes"] = [f"Raise `{MARKUP}`, or <i>not</i> `this"]
    summary["trees"][0]["disputed"] = 1
    path.write_text(json.dumps(summary))
    write_report(config)
    page = visit(config)
    assert page.locator("main > .note").text_content() == f"Raise {MARKUP}, or <i>not</i> `this"
    assert page.locator("main > .note *").all_text_contents() == [MARKUP]
    assert "BIRD" not in page.locator("#review").text_content()


def test_a_selectors_counts_open_its_choices(selected, visit):
    page = visit(selected)
    for kind, asked, choice in (
        ("rescued", "Is it found?", "chose 2 of"),
        ("fallbacks", "Is it lost?", "chose none"),
    ):
        page.locator(f'a[href$="selector:{kind}"]').click()
        expect(page.locator(".question")).to_have_text([asked])
        open_all(page)
        expect(page.locator(".rollout").last).to_contain_text(choice)
        expect(page.locator(".counted")).to_have_count(1)


def test_the_readmes_picture_can_be_retaken(arms, tmp_path):
    script, picture = CHECKOUT / "docs/images/retake_report.py", tmp_path / "report.png"
    subprocess.run([sys.executable, script, arms.output, "--out", picture], check=True)
    assert picture.read_bytes().startswith(b"\x89PNG")
