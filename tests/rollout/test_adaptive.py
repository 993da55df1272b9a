"""Drawing more than `k`: for a missing pair, for a sequential test, and within a budget."""

import contextlib
import itertools
import os
import random
import re
import signal
import subprocess

import pytest

from rollmill.core import progress
from rollmill.core.config import parse_config
from rollmill.core.config.references import advice
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, FaultyTasksError
from rollmill.exports.pairs import is_found, spread
from rollmill.report import Results
from rollmill.rollout.credit import Descendants
from rollmill.rollout.estimate import estimate
from rollmill.rollout.sequential_test import luck, sequential_test
from support.cast import by_seed, pipeline, spent
from support.exported import WRONG, item_in, right
from support.project import Project, served
from support.scripted_server import Reply, ScriptedServer
from support.tiny_model import make_tokenizer
from support.waiting import cached_rows, wait_until
from support.worlds import World, planted, summarised, true_margins

FIRST_RIGHT = {1: 1, 2: 4, 3: 99, 5: 3}  # by item, the index from which answers are right


def late_bloomer():
    first_seeds = {}

    def reply(model, prompt, seed):
        index, item = seed - first_seeds.setdefault(prompt, seed), item_in(prompt)
        return right(item, f" -- {index}") if index >= FIRST_RIGHT[item] else f"{WRONG} -- {index}"

    return reply


def plans(folder, server, stage=None, **settings):
    stages = [{"name": "planner", "model": "m", "prompt": "planner", "k": 2, "max_k": 8} | (stage or {})]
    usual = {
        "models": {"m": served(server)},
        "stages": stages,
        "pairs": [{"name": "set", "stage": "planner"}],
    }
    return Project(folder, train=3, dev=1, **usual | settings)


def sizes(project, split="train", stage="planner"):
    samples = project.table(f"round0/{split}/stages/{stage}/samples/*")
    return sorted(samples.group_by("group_id").len()["len"])


def rows(project, table):
    return sorted(project.table(f"round0/train/{table}/*").to_dicts(), key=str)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_group_draws_until_its_pairs_share_no_text_and_scores_read_only_the_first_k(tmp_path, fuse):
    with ScriptedServer(late_bloomer()) as server:
        project = plans(tmp_path, server, fuse=fuse)
        adaptive = summarised(project)["trees"]
        assert (sizes(project), sizes(project, "dev")) == ([6, 8, 8], [2])
        sides = project.table("round0/train/pairs/set/*").group_by("task_id").n_unique()
        assert sorted(sides.select("chosen_id", "rejected_id").rows()) == [(2, 1), (2, 2)]
        assert spent(server) == {"model": 24}

        project.settings["pairs"][0]["max_per_group"] = 1
        project.grow()
        assert sizes(project) == [2, 5, 8]

        project.settings["stages"][0]["max_k"] = None
        for tree, fixed in zip(adaptive, summarised(project)["trees"], strict=True):
            assert tree["scores"] == fixed["scores"]
            assert tree["stages"][0]["outcomes"] == fixed["stages"][0]["outcomes"]
        project.settings["stages"][0]["k"] = 8
        project.grow()
        assert spent(server) == {"model": 32 - 24}


def test_extra_fixes_leave_every_value_as_it_was(tmp_path):
    with ScriptedServer(World(critique=0.3, base=0.3)) as server:
        project = planted(tmp_path, server, 12, confidence=0)
        project.grow()
        fixed = rows(project, "pairs/set"), rows(project, "leaves")
        project.settings["stages"][2]["max_k"] = 6
        project.settings["pairs"].append({"name": "fixes", "stage": "fixer"})
        for fuse in (True, False):
            project.settings["fuse"] = fuse
            project.grow()
            assert (rows(project, "pairs/set"), rows(project, "leaves")) == fixed
            assert max(sizes(project, stage="fixer")) == 6


def test_a_set_of_certain_values_grows_whole_subtrees_below_its_extra_members(tmp_path):
    with ScriptedServer(World(critique=0.5, base=0.5)) as server:
        project = planted(tmp_path, server, 12, validator={"max_k": 12}, fixer={"k": 1, "temperature": 0})
        project.grow()
    assert len(rows(project, "pairs/set")) == 12
    assert max(sizes(project, stage="validator")) > 2
    assert sizes(project, stage="fixer") == [1] * sum(sizes(project, stage="validator"))


@pytest.mark.parametrize("preset", [None, "mats"])
def test_the_rule_of_mats_pairs_any_difference_and_draws_no_more(tmp_path, preset):
    with ScriptedServer(World(base=0.5)) as server:
        project = planted(tmp_path, server, 30, validator={"max_k": 12})
        project.settings["preset"] = preset
        project.settings["pairs"] = [{"name": "set", "stage": "validator", "signal": "value"}]
        project.settings["pairs"][0] |= {} if preset else {"confidence": 0}
        project.grow()
        assert spent(server) == {"planner": 30, "validator": 60, "fixer": 120}
    values = project.table("round0/train/credit/*").filter(stage="validator").group_by("group_id")
    differing = (values.n_unique()["value"] > 1).sum()
    assert len(project.lines("export/round0/pairs/set.jsonl")) == differing > 10


def test_the_tree_depends_on_neither_timing_nor_shards_nor_a_crash(tmp_path):
    world, settings = World(critique=0.6), {"confidence": 0.95, "fixer": {"max_k": 10}}
    with ScriptedServer(world) as server:
        (calm := planted(tmp_path / "calm", server, 30, **settings)).grow()
        needed = sum(spent(server).values())

    def unsteady(model, prompt, seed):
        return Reply(world(model, prompt, seed), latency_s=seed % 3 / 200)

    with ScriptedServer(unsteady, faults=lambda number, _: 400 if number == 170 else None) as server:
        rough = planted(tmp_path / "rough", server, 30, **settings)
        with pytest.raises(FaultyTasksError):
            rough.grow()
        spent(server)
        server.faults, rough.settings["shards"] = (), 3
        rough.grow()
        assert 0 < sum(spent(server).values()) < needed / 2
    assert rows(calm, "pairs/set")
    for table in ("pairs/set", "standings", "stages/fixer/samples"):
        assert rows(rough, table) == rows(calm, table)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_pairs(tmp_path):
    world, settings = World(critique=0.6), {"confidence": 0.95, "fixer": {"max_k": 10}}
    with ScriptedServer(world) as server:
        (calm := planted(tmp_path / "calm", server, 30, **settings)).grow()
        half, needed = len(server.requests) // 2, sum(spent(server).values())
    with ScriptedServer(world, faults=lambda number, _: "stall" if number >= half else None) as server:
        killed = planted(tmp_path / "killed", server, 30, **settings)
        run = subprocess.Popen(killed.snakemake_command(), cwd=killed.folder, start_new_session=True)
        try:
            wait_until(lambda: len(server.requests) > half and cached_rows(killed) >= half)
        finally:
            os.killpg(run.pid, signal.SIGKILL)
            run.wait()
        spent(server)
        server.faults = ()
        killed.run("--rerun-incomplete")
        assert 0 < sum(spent(server).values()) <= needed - half
    assert rows(calm, "pairs/set") and rows(killed, "pairs/set") == rows(calm, "pairs/set")


def test_confident_pairs_are_truly_ordered_and_carry_their_evidence(tmp_path):
    with ScriptedServer(world := World(critique=0.6)) as server:
        project = planted(tmp_path, server, 150)
        summary = summarised(project)
    margins = true_margins(project, world, "validator")
    assert len(margins) > 30 and sum(real > 0 for _, real in margins) >= 0.95 * len(margins)
    for pair in rows(project, "pairs/set"):
        assert (
            pair["chosen_draws"]
            == pair["rejected_draws"]
            >= pair["chosen_total"] - pair["rejected_total"]
            >= 3
        )
    assert summary["trees"][0]["pair_sets"][0]["evidence"] == "found"


def test_few_groups_are_paired_on_noise_and_none_of_those_pairs_is_exported(tmp_path):
    with ScriptedServer(World(base=0.5)) as server:
        summary = summarised(project := planted(tmp_path, server, 300))
        project.grow()
    (figures,) = summary["trees"][0]["pair_sets"]
    assert 0 < figures["pairs"] <= 0.05 * figures["groups"] and figures["withheld"]
    assert project.lines("export/round0/pairs/set.jsonl") == []
    assert any(note.startswith("Luck alone may have given") for note in summary["notes"])


def test_without_confidence_the_summary_counts_the_pairs_of_pure_luck(tmp_path):
    with ScriptedServer(World(base=0.5)) as server:
        summary = summarised(planted(tmp_path, server, 100, confidence=0))
    (figures,) = summary["trees"][0]["pair_sets"]
    assert figures["evidence"] == "none"
    assert figures["chance_pairs"] == pytest.approx(figures["pairs"], rel=0.25)
    assert re.match("The fixer does no better after some critiques.*`confidence: 0`", summary["notes"][0])


def test_few_pairs_are_put_down_to_chance_where_the_critique_decides(tmp_path):
    with ScriptedServer(World(critique=1, base=0.01)) as server:
        (figures,) = summarised(planted(tmp_path, server, 60, confidence=0))["trees"][0]["pair_sets"]
    assert figures["evidence"] == "found" and figures["chance_pairs"] < figures["pairs"] / 4


@pytest.mark.parametrize(("true_verdict", "pairs"), [(None, 0), (False, 3)])
def test_a_false_verdict_is_not_chosen_though_it_leads_to_right_fixes(tmp_path, true_verdict, pairs):
    def reply(model, prompt, seed):
        if model == "validator":
            return f"Remark {seed}. Conclude: {'correct' if seed % 2 else 'incorrect'}."
        is_right = model == "fixer" and "Conclude: correct.\n" in prompt
        return right(item_in(prompt), f" -- {seed}") if is_right else f"{WRONG} -- {seed}"

    with ScriptedServer(reply) as server:
        project = Project(tmp_path, train=3, **pipeline(server, k=(1, 2, 2)))
        own = {"name": "set", "stage": "validator", "signal": "value"}
        project.settings["pairs"] = [own if true_verdict is None else own | {"true_verdict": true_verdict}]
        project.grow()
    assert len(project.lines("export/round0/pairs/set.jsonl")) == pairs


def test_rewards_of_any_scale_settle_the_same_sequential_tests(tmp_path):
    def pairs(low, high):
        (folder := tmp_path / str(high)).mkdir()
        project = planted(folder, server, 40)
        (folder / "stars.py").write_text(
            "from rollmill import Environment\n\n"
            "class Stars(Environment):\n"
            f"    def score(self, task, answer): return {high} if answer.startswith('SELECT 1') else {low}\n"
        )
        (folder / "ask.jinja").write_text("{{ question }}")
        (folder / "review.jinja").write_text("{{ question }} {{ draft.text }}")
        (folder / "fix.jinja").write_text("{{ question }} {{ draft.text }} {{ critique }}")
        project.settings["environments"] = {"stars": {"class": "stars.py:Stars"}}
        project.settings["data"] = [{"split": "train", "path": "train.jsonl", "environment": "stars"}]
        for stage, prompt in zip(project.settings["stages"], ("ask", "review", "fix"), strict=True):
            stage |= {"environment": "stars", "prompt": f"{prompt}.jinja"}
        project.grow()
        return sorted(project.table("round0/train/pairs/set/*")["chosen_id", "chosen_draws"].rows())

    with ScriptedServer(World(critique=0.6)) as server:
        assert pairs(-5, 10) == pairs(0, 1) != []


def test_leaves_below_one_lucky_critique_are_one_piece_of_evidence_about_its_plan(tmp_path):
    with ScriptedServer(World(critique=0.5, base=0.5)) as server:
        stages = {"planner": {"k": 2}, "validator": {"max_k": 8}, "fixer": {"k": 6}}
        summary = summarised(planted(tmp_path, server, 60, stage="planner", confidence=0.95, **stages))
    (figures,) = summary["trees"][0]["pair_sets"]
    assert (figures["pairs"] <= 3, figures["evidence"]) == (True, "none")


@pytest.mark.parametrize(("members", "first", "most"), [(2, 2, 12), (4, 2, 8), (8, 1, 20), (3, 8, 8)])
@pytest.mark.parametrize("outcomes", [(0, 1), (0, 0.5, 1), (0, 0.01, 0.99, 1), (0, 0, 1)])
def test_equal_members_are_seldom_told_apart(members, first, most, outcomes):
    test, chance, settled, runs = sequential_test(members, first, most, 0.95), random.Random(0), 0, 3000
    for _ in range(runs):
        totals = [sum(chance.choices(outcomes, k=first)) for _ in range(members)]
        lead = max(totals) - min(totals)
        for draws in itertools.count(first):
            if (state := test.state(draws, lead)) != "open":
                break
            lead += chance.choice(outcomes) - chance.choice(outcomes)
        settled += state == "settled"
    assert settled / runs <= 0.05
    if outcomes == (0, 1):
        assert settled / runs == pytest.approx(luck(test, 0.5), abs=0.012)


@pytest.mark.parametrize("tasks", [3, 5, 8, 40, 400])
def test_no_effect_is_found_in_at_most_one_run_in_twenty(tasks):
    chance = random.Random(tasks)
    runs = ([chance.choice((-0.5, 0.5)) for _ in range(tasks)] for _ in range(2000))
    assert sum(is_found(sum(run), tasks / 4, tasks, 1) for run in runs) <= 100


@pytest.mark.parametrize(("samples", "expected"), [(3, [2, 2, 2]), (11, [2, 2, 7]), (16, [4, 4, 8])])
def test_a_budget_goes_first_to_mixed_groups_and_then_to_those_that_failed_least(tmp_path, samples, expected):
    with ScriptedServer(late_bloomer()) as server:
        (project := plans(tmp_path, server, budget={"samples": samples})).grow()
    assert sizes(project) == expected


def test_a_budget_of_tokens_is_never_passed(tmp_path):
    with ScriptedServer(late_bloomer()) as server:
        (project := plans(tmp_path, server, {"max_tokens": 20}, budget={"tokens": 80})).grow()
    lengths = [-(-len(text) // 3) for text in project.table("round0/train/stages/planner/samples/*")["text"]]
    assert len(lengths) > 6 and 60 < sum(lengths) <= 80


def test_a_budgeted_job_shows_its_accuracy_and_spending_before_any_tree_ends(tmp_path):
    seen = []

    def watch(number, body):
        if number == 3:  # the first extra draw
            state = progress._state
            wait_until(lambda: state.position.done == 6, 30)
            seen.append((state.position.total, state.counts["planner"]["graded"], list(state.spans)))

    with ScriptedServer(lambda *_: WRONG, faults=watch) as server:
        plans(tmp_path, server, budget={"samples": 11}).grow("pairs")
    assert seen == [(11, 6, ["planner"])]


def test_the_estimate_gives_the_least_and_the_most(tmp_path, server):
    project = plans(tmp_path, server)
    with contextlib.chdir(tmp_path):
        costs = estimate(parse_config(project.settings))
    assert [(cost.generations, cost.most) for cost in costs] == [(6, 24), (2, 2)]


@pytest.mark.parametrize(("extra_draws", "expected"), [(False, [2, 2, 2]), (True, [2, 2, 5])])
def test_grpo_groups_hold_extra_draws_only_on_request(tmp_path, extra_draws, expected):
    tokenizer = make_tokenizer(tmp_path / "tokenizer")
    with ScriptedServer(late_bloomer(), tokenizer=tokenizer) as server:
        project = plans(tmp_path, server, exports={"extra_draws": extra_draws})
        project.settings["models"]["m"] |= {"model": tokenizer, "chat_format": None}
        if extra_draws:
            project.settings["pairs"] = []
        project.grow("all")
    groups = [
        list(g)
        for _, g in itertools.groupby(
            project.lines("export/round0/groups/planner.jsonl"), lambda r: r["task_id"]
        )
    ]
    assert sorted(map(len, groups)) == expected
    assert all(sum(row["advantage"] for row in group) == pytest.approx(0) for group in groups)
    for group in groups:
        shown = repr(Results(project.results).show(group[0]["group_id"]))
        assert re.findall(r" ([+-]\d\.\d\d) ", shown) == [f"{row['advantage']:+.2f}" for row in group]


@pytest.mark.parametrize(("subtrees", "critiques"), [("answer", 4), ("result", 2)])
def test_answers_with_one_result_can_share_a_subtree(tmp_path, subtrees, critiques):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, train=1, **pipeline(server, k=(4, 1, 1)))
        project.settings["stages"][0]["subtrees"] = subtrees
        project.grow()
        assert spent(server)["validator"] == critiques
    assert len(rows(project, "leaves")) == 4


def test_a_config_that_cannot_settle_its_sequential_tests_or_share_its_budget_says_so(tmp_path, server):
    settings = planted(tmp_path, server, 1).settings
    assert advice(parse_config(settings)) == []
    settings["stages"][2]["max_k"] = 2
    assert "can seldom settle a pair" in advice(parse_config(settings))[0]
    settings["stages"][2]["max_k"] = None
    with pytest.raises(ConfigError, match="`shards: 1`"):
        parse_config(settings | {"shards": 2, "budget": {"samples": 9}})


def test_the_estimate_bounds_what_sequential_tests_draw(tmp_path):
    with ScriptedServer(World(plan=0.4, critique=0.3, base=0.5)) as server:
        project = planted(tmp_path, server, 5, planner={"k": 2})
        project.settings["pairs"].append({"name": "plans", "stage": "planner", "signal": "value"})
        with contextlib.chdir(tmp_path):
            costs = {cost.stage: cost for cost in estimate(parse_config(project.settings))}
        project.grow()
    drawn = spent(server)
    assert costs["validator"].most == 5 * 2 * 24
    assert all(costs[name].generations < drawn[name] <= costs[name].most for name in ("validator", "fixer"))


@pytest.mark.parametrize(("effect", "fewest", "most"), [(0, 0, 1), (0.5, 8, 20)])
def test_a_critique_that_repeats_itself_gets_fixes_of_its_own(tmp_path, effect, fewest, most):
    world = World(plan=effect, base=0.5)

    def terse(model, prompt, seed):
        return "critique 0" if model == "validator" else world(model, prompt, seed)

    with ScriptedServer(terse) as server:
        (project := planted(tmp_path, server, 20, stage="planner", planner={"k": 4})).grow()
    margins = true_margins(project, world, "planner")
    assert fewest <= len(margins) <= most
    assert not effect or all(real > 0 for _, real in margins)


def test_a_stage_that_is_paired_with_the_critique_draws_for_its_sequential_test(tmp_path):
    world = World(critique=0.5, base=0.5)

    def reply(model, prompt, seed):
        return f"Aside {seed}" if model == "second" else world(model, prompt, seed)

    with ScriptedServer(reply) as server:
        project = planted(tmp_path, server, 20)
        stages, project.settings["models"]["second"] = project.settings["stages"], served(server, "second")
        stages.insert(2, stages[1] | {"name": "second", "model": "second", "paired_with": "validator"})
        project.grow()
    margins = true_margins(project, world, "validator")
    assert len(margins) >= 5 and all(real > 0 for _, real in margins)


def test_plans_that_share_a_group_of_critiques_do_not_wish_for_ever(tmp_path):
    world, first_seeds = World(plan=0.5, base=0.5), {}

    def twins(model, prompt, seed):
        index = seed - first_seeds.setdefault(prompt, seed)
        if model == "planner":
            return Reply(f"SELECT 'plan {1 if index < 2 else -1}'", "stop" if index else "length")
        return world(model, prompt, seed)

    with ScriptedServer(twins) as server:
        stages = {"planner": {"k": 3}, "validator": {"max_k": 6}}
        project = planted(tmp_path, server, 3, stage="planner", confidence=0.95, **stages)
        project.settings["pairs"].append(
            {"name": "b", "stage": "validator", "signal": "value", "within": "draft"}
        )
        project.grow()
    assert max(sizes(project, stage="validator")) > 2


def test_the_test_for_a_signal_does_not_depend_on_the_scale_of_the_rewards():
    members = [Descendants([stars] * 2, 2, 2, Stage(name="fixer", model="m", prompt="p")) for stars in (1, 5)]
    assert spread(members) == 8
