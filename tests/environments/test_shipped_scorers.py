"""The scorers that people copy, as the manual and the examples have them."""

import asyncio
import json

import pytest

from rollmill import TaskRewarder, find_number, read_tasks
from rollmill.environments.toolbox import Toolbox
from rollmill.prompts.replies import ToolCall
from support.manual import blocks
from support.project import CHECKOUT
from support.repositories import needs_bubblewrap

MANUAL = blocks("docs/environments.md", "python")
SCORERS = ["Maths", "Guess", "Sums", "sums/maths.py:Maths", "gsm8k/maths.py:Maths", "tools/shop.py:Shop"]
# Each target, with replies that are right and replies that are wrong.
CASES = {
    7: (
        [
            "7",
            "It is 7.",
            "It is 7.0",
            "**7**",
            "3 + 4 = 7",
            "Pears:\n- 7",
            "答案是7",
            "So...7",
            r"\boxed{7}",
        ],
        [
            "",
            "No idea.",
            "It is 2.7",
            "17",
            "-7",
            ".7",
            "7.5",
            "7e3",
            "2/7",
            "6 or 7",
            "7 or 8",
            "6-7",
            "7 8",
        ],
    ),
    "1,000": (["It is 1,000.", "$1,000.00", "1000", "1 000", "1{,}000"], ["1,0000", "1.000", "21,000"]),
    2: (["2 m^3", r"2 \text{ cm}^{3}"], ["7 cm^2", r"7 \text{ cm}^{2}", "7^2"]),
    -2.5: (["-2.50", "It is \u22122.5.", "-$2.50"], ["2.5", "4-2.5"]),
    0: (["0", "0.0", "US$0 for 0 mp3s"], ["1,000", "1.0", f"0e{'9' * 30}"]),
    10**20: ([str(10**20)], [str(10**20 + 1), "9" * 5000, f"{10**20}.{'0' * 5000}1"]),
}


def scorer_of(folder, name, targets):
    place = f"{CHECKOUT}/examples/{name}"
    if name.isalpha():
        (folder / "own.py").write_text(next(block for block in MANUAL if f"class {name}(" in block))
        place = f"{folder}/own.py:{name}"
    rows = [
        {"question": f"{n}?", "answer": it, "coins": it, "tests": f"assert solve() == {it}"}
        for n, it in enumerate(targets)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = read_tasks(folder / "rows.jsonl", environment=place)
    reward, ids = TaskRewarder(tasks), dict(zip(targets, (task.task_id for task in tasks), strict=True))

    def rewarded(target, replies):
        scores = reward(completions=replies, task_id=[ids[target]] * len(replies))
        return [reply for reply, score in zip(replies, scores, strict=True) if score]

    return rewarded


@pytest.mark.parametrize("name", SCORERS)
def test_a_scorer_of_numbers_rewards_just_the_right_replies(tmp_path, name):
    rewarded = scorer_of(tmp_path, name, list(CASES))
    for target, (right, wrong) in CASES.items():
        assert rewarded(target, [*right, *wrong]) == right


def test_init_writes_the_class_that_the_manual_shows():
    assert (CHECKOUT / "examples/sums/maths.py").read_text() == MANUAL[0]


def test_gsm8ks_mark_names_the_answer_and_a_heading_does_not(tmp_path):
    right = ["#### 7 (3 + 4)", "####\n**$7**\nCheck: 7 - 4 = 3", "#### Step 2\nIt is 7."]
    wrong = ["#### 7 or 8", "#### Step 7\nIt is 8.", "#### 8\nNot 7", "#### -7"]
    assert scorer_of(tmp_path, "gsm8k/maths.py:Maths", [7])(7, right + wrong) == right


def test_equal_numbers_count_as_one_in_the_vote():
    assert {str(find_number(text)) for text in ("1,000", "1000.00", "1e3")} == {"1000"}


def test_the_guessing_game_answers_any_reply():
    exec(next(block for block in MANUAL if "class Hints" in block), names := {})
    steps = [asyncio.run(names["Hints"](7).step(reply)) for reply in ("9" * 5000, "Is it 6?", "", "7.")]
    assert [step.observation for step in steps] == ["Lower.", "Higher.", "Name one number.", None]


def test_a_product_of_5000_digits_stops_no_job():
    exec(next(block for block in MANUAL if "def multiply" in block), names := {})
    call = ToolCall("multiply", {"a": 10**2500, "b": 10**2500})
    assert asyncio.run(Toolbox([names["multiply"]], "task", 60).call(call)).text == "1" + "0" * 5000


@needs_bubblewrap
def test_the_sandbox_example_scores_what_solve_returns(tmp_path):
    code = "def solve():\n    return 42\n"
    right = [
        code,
        f"Here:\n```python\n{code}```\nUse it so:\n```python\nprint(solve())\n```",
        f"import warnings\nwarnings.warn('old')\n{code}print(solve())",
    ]
    wrong = ["", "print(42)\nraise SystemExit(0)", "import os\nos._exit(0)", code.replace("42", "421")]
    assert scorer_of(tmp_path, "Python", [42])(42, right + wrong) == right
