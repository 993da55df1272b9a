import contextlib
import json
import random
import re
import shutil
from collections import Counter, defaultdict

import polars as pl
import pytest

from rollmill.core.config import parse_config
from rollmill.core.errors import ConfigError
from rollmill.report import Results
from rollmill.rollout.estimate import estimate
from rollmill.rollout.tournament import read_choice
from support.cast import by_seed, pipeline, spent
from support.project import Project, question, served
from support.repositories import FIX, fenced, make_task
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer
from support.worlds import summarised

SELECTOR = {"name": "selector", "model": "selector", "prompt": "selector", "output": "choice"}
PLANNER = {"name": "planner", "model": "selector", "prompt": "planner", "k": 2}
RIGHT = "SELECT price FROM item WHERE id = 1"


def shown(prompt):
    return re.findall(r"Candidate \d+:\n(.*)", prompt)


def truthful(model, prompt, seed):
    if model != "selector":
        return by_seed(model, prompt, seed)
    right = [at for at, answer in enumerate(shown(prompt), 1) if "price" in answer]
    return f"Of these {len(shown(prompt))} I take {right[0] if right else 1}."


def wrong(*numbers):
    return [f"SELECT {100 + number}" for number in numbers]


def choosing(folder, server, replies, split="train", **selector):
    """One task for each list of replies, all asking for the price of item 1."""
    project = Project(
        folder,
        **{"train": 0, split: 1},
        models={"old": {"engine": "replay", "path": "old.jsonl"}, "selector": served(server, "selector")},
        stages=[{"name": "planner", "model": "old", "prompt": "planner", "k": 10}, SELECTOR | selector],
    )
    project.write_questions(split, [question(1) | {"task_id": f"t{n}"} for n in range(len(replies))])
    rows = [{"task_id": f"t{n}", "replies": own} for n, own in enumerate(replies)]
    (project.folder / "old.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return project


def plausible(tasks):
    """Ten samples a task, of which about half are right and the rest scatter."""
    chance = random.Random(1)
    rates = [chance.choice([0, 0.15, 0.6, 0.9]) for _ in range(tasks)]
    return [
        [RIGHT if chance.random() < rate else wrong(chance.randrange(6))[0] for _ in range(10)]
        for rate in rates
    ]


def test_a_selector_that_is_told_the_truth_reaches_the_oracle(tmp_path):
    with ScriptedServer(truthful) as server:
        project = choosing(tmp_path, server, plausible(40), "dev", max_candidates=3)
        tree = summarised(project)["trees"][0]
    (figures,) = tree["selectors"]
    assert figures["pass_at_1"] < figures["vote"] < figures["accuracy"] == figures["oracle"] < 1
    assert tree["scores"]["accuracy"] == figures["accuracy"]
    assert (figures["rescued"], figures["spoiled"]) == (round(40 * (figures["oracle"] - figures["vote"])), 0)
    assert figures["matches"] == len(server.requests) > figures["contested"]
    assert {len(shown(request["prompt"])) for request in server.requests} == {2, 3}
    assert not any("golden" in request["prompt"] for request in server.requests)
    predicted = next(project.results.glob("round0/dev/predictions/*/*.json")).read_text()
    assert predicted.count(RIGHT) == round(40 * figures["oracle"])
    for line in project.lines("round0/dev/trajectories.jsonl"):
        correct = {leaf["path"]: leaf["correct"] for leaf in line["trajectories"]}
        assert correct[line["chosen"]] == any(correct.values())
    assert "Choosing an answer" in (project.results / "report.html").read_text()
    assert "s1 selector" in repr(Results(project.results).show("t0"))


@pytest.mark.parametrize(("habit", "favoured"), [("random", None), ("first", 1)])
def test_a_blind_selector_does_not_beat_the_vote_and_a_bias_is_told(tmp_path, habit, favoured):
    def blind(model, prompt, seed):
        return "1" if habit == "first" else str(random.Random(seed).randint(1, len(shown(prompt))))

    with ScriptedServer(blind) as server:
        summary = summarised(choosing(tmp_path, server, plausible(40), "dev"))
    (figures,) = summary["trees"][0]["selectors"]
    assert figures["accuracy"] < figures["vote"]
    assert (figures["favoured"], figures["fallbacks"]) == (favoured, 0)
    assert sum(each["expected"] for each in figures["positions"]) == pytest.approx(figures["matches"])
    assert any("favours position 1" in note for note in summary["notes"]) == bool(favoured)


def test_unreadable_choices_give_the_vote_and_a_lone_candidate_needs_no_call(tmp_path):
    replies = [
        [*wrong(1, 2, 3, 4), RIGHT, RIGHT],
        [*wrong(1), RIGHT, *wrong(2)],
        [RIGHT, RIGHT + " AND 1", "SELECT nothing", "No idea."],
        ["SELECT nothing", "No idea."],
    ]
    with ScriptedServer(lambda model, prompt, seed: ["Hm.", "7", "<think>1"][seed % 3]) as server:
        project = choosing(tmp_path, server, replies, max_candidates=2)
        summary = summarised(project)
    scores = project.table("round0/train/scores/*").filter("is_final").sort("task_id")
    assert scores["chosen_id"].to_list() == scores["voted_id"].to_list()
    assert scores.select("candidates", "accuracy").rows() == [(5, 1), (3, 0), (1, 1), (0, 0)]
    (figures,) = summary["trees"][0]["selectors"]
    assert figures["fallbacks"] == figures["matches"] == len(server.requests) == 4 + 2
    assert any("6 of 6 choices by 'selector' could not be read" in note for note in summary["notes"])


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        *[("2", 2), ("Not 1, but **3**.", 3), ("candidate-2", 2), ("02", 2), ("1. SELECT T2.id", 1)],
        *[("", None), ("0", None), ("2, or 4", None), ("-1", None), ("1.2", None), ("9" * 5000, None)],
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_last_number_is_the_choice(reply, choice):
    assert read_choice(reply, 3) == choice


def test_the_seed_alone_decides_the_order_and_an_estimate_counts_the_matches(tmp_path):
    with ScriptedServer(truthful) as server:
        project, orders = choosing(tmp_path, server, [[RIGHT, *wrong(*range(6))]], max_candidates=3), []
        for seed, cached in ((1, 0), (1, 3), (2, 0)):
            project.settings["seed"] = seed
            with contextlib.chdir(tmp_path):
                cost = estimate(parse_config(project.settings))[1]
            project.grow()
            assert (cost.generations, cost.cached, spent(server).get("selector", 0)) == (
                3,
                cached,
                3 - cached,
            )
            orders.append(project.table("round0/train/stages/selector/nodes/*")["candidates"].to_list())
    assert orders[0] == orders[1] != orders[2]


def test_fused_or_not_it_sees_the_first_k_and_changes_nothing_above(tmp_path):
    def varied(model, prompt, seed):
        reply = truthful(model, prompt, seed)
        return reply.replace("SELECT name", f"SELECT {seed}") if model != "selector" else reply

    def tables(project, pattern="round0/**/*.parquet"):
        paths = sorted(project.results.glob(pattern))
        return {path.relative_to(project.results): pl.read_parquet(path).to_dicts() for path in paths}

    with ScriptedServer(varied) as server:
        project = Project(tmp_path, train=4, **pipeline(server, k=(2, 2, 1)))
        project.settings["stages"][2]["max_k"] = 4
        project.grow()
        above = tables(project, "round0/train/pairs/**/*.parquet"), tables(project, "round0/train/leaves/*")
        spent(server)
        project.settings["models"]["selector"] = served(server, "selector")
        project.settings["stages"].append(SELECTOR | {"k": 2, "max_candidates": 2})
        project.grow()
        assert spent(server).keys() == {"selector"}
        unfused = tables(project)
        assert all(unfused[path] == rows for kind in above for path, rows in kind.items())
        project.settings["fuse"] = True
        project.grow()
        assert (spent(server), tables(project)) == ({}, unfused)
    extras = set(project.table("round0/train/stages/fixer/samples/*").filter("extra")["sample_id"])
    candidates = project.table("round0/train/stages/selector/nodes/*")["candidates"].to_list()
    assert extras and any(candidates) and extras.isdisjoint(each for own in candidates for each in own)
    scores = project.table("round0/train/scores/*").filter("is_final")
    assert scores["accuracy"].to_list() == scores["oracle"].to_list()


def test_a_users_environment_shows_answers_and_votes_but_not_its_feedback(tmp_path):
    (tmp_path / "guess.py").write_text(
        "from rollmill import Environment\n"
        "class Guess(Environment):\n"
        "    def score(self, task, answer): return float(answer == task.target['word'])\n"
        "    def feedback(self, task, answer): return 'It is ' + task.target['secret']\n"
    )
    with ScriptedServer(truthful) as server:
        project = choosing(tmp_path, server, [["cost", "price", "cost"]], environment="guess")
        project.write_questions(
            "train", [{"task_id": "t0", "question": "Q?", "word": "price", "secret": "zz"}]
        )
        (tmp_path / "ask.jinja").write_text("{{ question }}")
        project.settings["environments"] = {"guess": {"class": "guess.py:Guess"}}
        project.settings["data"] = [{"split": "train", "path": "train.jsonl", "environment": "guess"}]
        project.settings["stages"][0] |= {"environment": "guess", "prompt": "ask.jinja"}
        project.grow()
    (prompt,) = (request["prompt"] for request in server.requests)
    assert "Question: Q?\n" in prompt and "cost\nVotes: 2\n" in prompt and "zz" not in prompt
    assert project.table("round0/train/scores/*").filter("is_final").select("vote", "accuracy").rows() == [
        (False, 1)
    ]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap on PATH")
def test_it_chooses_among_patches_and_leaves_other_tasks_alone(tmp_path):
    task, tokenizer = make_task(tmp_path), make_tokenizer(tmp_path / "tokenizer")
    commands = [FIX, "sed -i 's/a - b/a * b/' calc.py"]

    def reply(model, prompt, seed):
        if model == "selector":
            return str(prompt[: prompt.index("a + b")].count("Candidate "))
        return RIGHT if "item 1" in prompt else fenced(commands[seed % 2])

    with ScriptedServer(reply, tokenizer=tokenizer) as server:
        model = {"engine": "server", "url": server.url, "model": str(tokenizer), "revision": "1"}
        agent = {"name": "agent", "model": "m", "prompt": "bash-agent", "k": 4, "max_turns": 1}
        stages = [PLANNER | {"model": "m"}, *(each | {"environment": "bash"} for each in (agent, SELECTOR))]
        models = {"m": model, "selector": served(server, "selector")}
        project = Project(tmp_path, train=0, dev=1, models=models, stages=stages)
        bug = {"environment": "bash", "issue": task.question, "repo": task.repo}
        project.write_questions("dev", [question(1), bug | {"test_command": task.test_command}])
        tree = summarised(project)["trees"][0]
    (figures,) = tree["selectors"]
    assert [figures[key] for key in ("tasks", "pass_at_1", "vote", "accuracy")] == [1, 0.5, None, 1]
    assert (tree["scores"]["tasks"], tree["scores"]["accuracy"]) == (2, 1)


def test_training_rows_need_no_sampling_and_put_the_right_one_everywhere_equally(tmp_path):
    replies = [[RIGHT, *wrong(*range(8))], [*wrong(1, 1), RIGHT], [RIGHT], wrong(1, 2)]
    with ScriptedServer(truthful) as server:
        project = choosing(tmp_path, server, replies)
        project.grow()
        spent(server)
        project.settings["exports"] = {"sft": ["selector"], "sft_per_group": 4, "tinker": True}
        project.settings["pairs"] = [{"name": "picks", "stage": "selector", "max_per_group": 4}]
        summary = summarised(project)
        assert spent(server) == {}
    for name, side in (("sft/selector", "completion"), ("pairs/picks", "chosen")):
        places = defaultdict(Counter)
        for row in project.lines(f"export/round0/{name}.jsonl"):
            answers, reply = shown(row["prompt"][0]["content"]), int(row[side][0]["content"])
            assert [at for at, answer in enumerate(answers, 1) if answer == RIGHT] == [reply]
            assert side == "completion" or answers[int(row["rejected"][0]["content"]) - 1] != RIGHT
            places[len(answers)][reply] += 1
        assert places == {n: dict.fromkeys(range(1, n + 1), 2 if n == 2 else 1) for n in (2, 3, 4, 5)}
    (counts,) = summary["trees"][0]["pair_sets"]
    assert (counts["pairs"], counts["groups"], counts["groups_without_signal"]) == (16, 4, 2)


def test_the_mats_preset_lists_queries_and_their_results(tmp_path):
    with ScriptedServer(truthful) as server:
        project = choosing(tmp_path, server, [[RIGHT, *wrong(1)]])
        project.settings["preset"] = "mats"
        project.grow()
    prompt = server.requests[0]["prompt"]
    assert "Question: What does item 1 cost?\nHint: None\n" in prompt
    assert re.search(rf"\n[12]\. {RIGHT}\nExecution result: +price\n0 +2.5\n", prompt)


@pytest.mark.parametrize(
    ("change", "template", "complaint"),
    [
        ({"stages": [SELECTOR]}, "", "a choice needs answers"),
        ({"stages": [PLANNER, SELECTOR, PLANNER | {"name": "late"}]}, "", "nothing can follow the selector"),
        ({"stages": [PLANNER | {"max_candidates": 3}]}, "", "only a selector has candidates"),
        ({"stages": [PLANNER, SELECTOR | {"max_candidates": 1}]}, "", "greater than or equal to 2"),
        ({"stages": [PLANNER, SELECTOR | {"max_k": 3}]}, "", "one choice for the whole task"),
        ({"stages": [PLANNER, SELECTOR | {"max_turns": 3}]}, "", "a choice has one turn"),
        ({"stages": [PLANNER, SELECTOR | {"output": "answer"}]}, "", "`output: choice` has them"),
        ({"pairs": [{"name": "p", "stage": "selector", "signal": "value"}]}, "", r"pairs\[0\].signal"),
        ({}, "{% for c in candidates %}{{ c.reward }}{% endfor %}", "would leak the label"),
        ({}, "{{ draft.sql }}", "sees `candidates` in its place"),
    ],
)
def test_mistakes_are_refused_with_their_cause(tmp_path, change, template, complaint):
    (tmp_path / "own.jinja").write_text(template)
    selector = SELECTOR | {"prompt": str(tmp_path / "own.jinja")}
    project = Project(tmp_path, models={"selector": {"model": "any"}}, stages=[PLANNER, selector])
    with pytest.raises(ConfigError, match=complaint):
        project.check(**change)


def test_kto_rows_are_refused_as_they_would_blame_it_for_the_candidates(tmp_path):
    project = Project(tmp_path, models={"selector": {"model": "any"}}, stages=[PLANNER, SELECTOR])
    with pytest.raises(ConfigError, match="kto: the selector"):
        project.check(exports={"kto": ["selector"]})
