"""`rollmill.Online`, with a scripted policy and the real environments."""

import asyncio
import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest

from rollmill import Online, TaskRewarder, load_tasks
from rollmill.core.errors import ConfigError, InfrastructureError, InputError, RollmillError
from support.chats import with_template
from support.images import build, busybox, needs_images
from support.project import question, served
from support.repositories import needs_bubblewrap
from support.roles import HELPFUL, IDLE, OBSERVED, RIGHT, SCRIPTS, WRONG, Scripted, frozen, group_of
from support.scripted_server import ScriptedServer

ROLES = [pytest.param(role, marks=[needs_bubblewrap] * (role == "agent")) for role in SCRIPTS]


def sampled(row):
    return list(itertools.compress(row["token_ids"], row["loss_mask"]))


def playing(made, role):
    return Scripted(made.folder / "tiny", *SCRIPTS[role])


@pytest.mark.parametrize("role", ROLES)
def test_a_group_holds_the_sampled_ids_and_masks_the_rest(project, role):
    policy = playing(made := project(role), role)
    with Online(made.write_config(), role) as online:
        rows = sorted(group_of(online, policy), key=lambda row: -row["reward"])
    assert [(row["reward"], row["advantage"]) for row in rows] == [(1, 0.5), (0, -0.5)]
    for row, script in zip(rows, SCRIPTS[role], strict=True):
        assert sampled(row) == [token for reply in script for token in policy.spell(reply)]
        assert row["logprobs"] == [-0.5 * bit for bit in row["loss_mask"]]
    assert len({tuple(row["token_ids"][: row["loss_mask"].index(1)]) for row in rows}) == 1
    assert OBSERVED[role] in "".join(policy.renderer.decode(row["token_ids"]) for row in rows)


@needs_images
def test_an_agent_plays_and_is_graded_in_its_image(project):
    made = project("agent")
    image = build(made.folder / "image", busybox(), {"app/calc.py": "a - b"}, workdir="/app")
    task = {"issue": "add subtracts", "image": image, "test_command": "grep -F 'a + b' /app/calc.py"}
    made.write_questions("train", [task])
    with Online(made.write_config(), "agent") as online:
        assert sorted(row["reward"] for row in group_of(online, playing(made, "agent"))) == [0, 1]


@pytest.mark.parametrize("role", ROLES)
def test_rows_equal_those_that_the_workflow_exports(project, role):
    made = project(role)
    policy = Scripted(made.folder / "tiny", SCRIPTS[role][0], letters=False)

    def as_the_policy(model, prompt, seed):
        return SCRIPTS[role][0][prompt.count("<|im_start|>assistant") - 1]

    with ScriptedServer(as_the_policy, tokenizer=made.folder / "tiny") as own:
        made.settings["models"]["tiny"] |= {"engine": "server", "url": own.url, "revision": "1"}
        made.settings["exports"] = {"groups": [role]}
        made.grow()
    with Online(made.settings, role) as online:
        rows = [row for visit in range(8) for row in group_of(online, policy, visit=visit)]
    exported = made.lines(f"export/round0/groups/{role}.jsonl")

    def by_slot(rows):
        """The rest of an id tells the policy from the configured model."""
        return {row["sample_id"].rpartition("-")[0]: row | {"logprobs": 0, "sample_id": 0} for row in rows}

    assert by_slot(rows) == by_slot(exported)


def test_stages_above_are_cached_and_the_policy_never_is(project, server):
    made = project("validator")
    made.settings["stages"][2]["temperature"] = 0
    for _ in range(2):
        policy = playing(made, "validator")
        with Online(made.settings, "validator") as online:
            prompts = {group_of(online, policy)[0]["group_id"] for _ in range(8)}
        assert (len(prompts), len(policy.asked)) == (2, 16)
        assert server.generations == 2 + 2 * 2  # two drafts, and one greedy fix after each review of each


def test_the_luck_below_is_new_at_each_visit_and_shared_by_equal_siblings(project, server):
    server.reply = lambda model, prompt, seed: WRONG if model == "planner" or seed % 3 else RIGHT
    made = project("validator")
    made.settings["stages"][0]["k"] = 1
    with Online(made.settings, "validator") as online:
        groups = [group_of(online, Scripted(made.folder / "tiny", [IDLE])) for _ in range(12)]
    assert {row["reward"] for rows in groups for row in rows} == {0, 0.5}
    assert not any(row["advantage"] for rows in groups for row in rows)


def test_a_first_stage_is_paid_by_its_reward_or_by_its_value(project, server):
    made = project("validator")
    planner, _, fixer = made.settings["stages"]
    made.settings["stages"] = [planner | {"model": "tiny"}, fixer]
    server.reply = lambda model, prompt, seed: RIGHT if "id = 2" in prompt else WRONG
    for signal, rewards in ((None, [1, 0]), ("value", [0, 1])):
        with Online(made.settings, "planner", signal) as online:
            rows = group_of(online, Scripted(made.folder / "tiny", [RIGHT], [WRONG]))
        assert [row["reward"] for row in rows] == rewards
        assert bool(server.generations) == bool(signal)


def test_a_selector_is_paid_for_its_choice(project, server):
    made = project("validator")
    made.settings["stages"][1:] = [
        {"name": "judge", "model": "tiny", "prompt": "selector", "output": "choice"}
    ]
    server.reply = lambda model, prompt, seed: [RIGHT, WRONG][seed % 2]
    with Online(made.settings, "judge") as online:
        rows = group_of(online, Scripted(made.folder / "tiny", ["1"], ["2"], ["Neither."]), 3)
    assert sorted(row["reward"] for row in rows) == [0, 0, 1] and rows[2]["reward"] == 0


def test_a_skipped_stage_has_no_group(project):
    made = project("validator")
    made.settings["stages"][1]["when"] = "'id = 3' in draft.sql"
    policy = playing(made, "validator")
    with Online(made.settings, "validator") as online:
        assert all(group_of(online, policy) for _ in range(4))
    assert all("id = 3" in policy.renderer.decode(prompt) for prompt in policy.asked)
    made.settings["stages"][1]["when"] = "false"
    with Online(made.settings, "validator") as online:
        assert group_of(online, policy) == []


def test_only_trainable_tasks_of_the_train_split_are_offered(project):
    made = project("explorer")
    rows = [question(1), question(2), question(3) | {"sql": "SELECT nothing"}]
    made.write_questions("train", [row | {"task_id": name} for name, row in zip("abc", rows, strict=True)])
    made.write_questions("dev", [question(2) | {"task_id": "d"}])
    made.settings["data"].append({"split": "dev", "path": "dev.jsonl", "databases": "databases"})
    online = Online(made.settings, "explorer")
    assert online.task_ids == ["a"]
    with pytest.raises(InputError, match="only trainable tasks"):
        asyncio.run(online.group("d", playing(made, "explorer")))


def test_a_reply_ends_at_its_stop_string_and_a_cut_off_one_is_never_raised(project):
    made = project("validator")
    made.settings["stages"][1] |= {"stop": ["!"], "max_tokens": 14}
    policy = Scripted(made.folder / "tiny", [f"{HELPFUL}! More"], [HELPFUL * 2], [IDLE])
    with Online(made.settings, "validator") as online:
        stopped, cut, idle = group_of(online, policy, 3)
    assert sampled(stopped) == policy.spell(f"{HELPFUL}!")[:-1] and stopped["advantage"] > 0
    assert (cut["reward"], cut["finish_reason"], len(sampled(cut))) == (1, "length", 14)
    assert cut["advantage"] == idle["advantage"] < 0


def test_an_episode_ends_where_its_room_does(project):
    policy = playing(made := project("explorer"), "explorer")
    with Online(made.settings, "explorer") as online:
        rows = group_of(online, policy, max_response=70)
    assert {row["finish_reason"] for row in rows} == {"context", "submitted"}
    assert all(len(row["token_ids"]) - row["loss_mask"].index(1) <= 70 for row in rows)


def test_a_template_that_rewrites_earlier_turns_gives_a_row_for_each_sequence(project):
    made = project("explorer")
    with_template(made.folder / "tiny", "qwen3")
    good, bad = ([f"<think>Hm.</think>{reply}" for reply in script] for script in SCRIPTS["explorer"])
    made.settings["stages"][0]["max_tokens"] = 200
    policy = Scripted(made.folder / "tiny", good, bad)
    with Online(made.settings, "explorer") as online:
        rows = [row for row in group_of(online, policy) if row["reward"]]
    assert [(row["segment"], row["advantage"]) for row in rows] == [(0, 0.5), (1, 0.5)]
    assert [sampled(row) for row in rows] == [policy.spell(reply) for reply in good]
    assert all(row["token_ids"][: row["loss_mask"].index(1)] in policy.asked for row in rows)


def test_a_slow_episode_holds_up_no_other(project):
    scripted = Scripted((made := project("explorer")).folder / "tiny", SCRIPTS["explorer"][0])

    async def play(online):
        calls, others_done = itertools.count(), asyncio.Event()

        async def policy(prompt_ids, sampling):
            if (call := next(calls)) == 0:
                await asyncio.wait_for(others_done.wait(), 60)
            elif call == 3 * 2:  # the second turn of the last other episode
                others_done.set()
            return await scripted(prompt_ids, sampling)

        return await asyncio.gather(*(online.group(online.task_ids[0], policy, 2) for _ in range(2)))

    with Online(made.settings, "explorer") as online:
        assert [row["reward"] for rows in asyncio.run(play(online)) for row in rows] == [1] * 4


def test_siblings_that_are_asked_for_one_by_one_share_their_prompt(project, server):
    drafts = (WRONG.replace("2", str(number)) for number in itertools.count(10))
    server.reply = lambda model, prompt, seed: next(drafts) if model == "planner" else WRONG
    policy = playing(made := project("validator"), "validator")

    async def play(online):
        return await asyncio.gather(*(online.group(online.task_ids[0], policy, 1, visit=7) for _ in range(4)))

    with Online(made.settings, "validator") as online:
        assert len({rows[0]["group_id"] for rows in asyncio.run(play(online))}) == 1


def test_a_fault_raises_and_is_never_a_zero(project):
    made = project("validator")
    with ScriptedServer(frozen, faults=[401] * 9) as broken:
        made.settings["models"]["fixer"] = served(broken, "fixer")
        with (
            Online(made.settings, "validator") as online,
            pytest.raises((InfrastructureError, InputError), match="401"),
        ):
            group_of(online, playing(made, "validator"))


def test_an_engine_that_could_not_start_is_tried_again(project, server):
    made = project("validator")
    with ScriptedServer(frozen, models=["another"]) as late:
        made.settings["models"]["fixer"] = served(late, "fixer")
        with Online(made.settings, "validator") as online:
            with pytest.raises(RollmillError):
                group_of(online, playing(made, "validator"))
            late.models = None
            assert [row["reward"] for row in group_of(online, playing(made, "validator"))] == [1, 0]


def test_a_stage_that_is_paired_with_the_policy_treats_siblings_alike(project, server):
    made = project("validator")
    made.settings["stages"][2]["paired_with"] = "validator"
    server.reply = lambda model, prompt, seed: WRONG if model == "planner" or seed % 2 else RIGHT
    with Online(made.settings, "validator") as online:
        rows = group_of(online, Scripted(made.folder / "tiny", [IDLE]), 4)
    assert [row["reward"] for row in rows] == [0.5] * 4


def test_a_prompt_that_does_not_fit_is_named_once(project, capsys):
    made = project("explorer")
    made.settings["models"]["tiny"]["context_length"] = 8
    with Online(made.settings, "explorer") as online:
        assert [group_of(online, playing(made, "explorer")) for _ in range(2)] == [[], []]
    assert capsys.readouterr().err.count("'explorer' ran out of context") == 1


def test_a_gold_that_has_gone_bad_raises(project):
    made = project("explorer")
    with Online(made.settings, "explorer") as online, pytest.raises(InputError, match="since the audit"):
        shutil.rmtree("results/cache")  # which holds the gold's result
        with closing(sqlite3.connect("databases/shop/shop.sqlite")) as database:
            database.execute("ALTER TABLE item RENAME price TO cost")
        group_of(online, playing(made, "explorer"))


def test_a_policys_own_fault_is_raised_as_itself_and_the_next_group_works(project):
    scripted = playing(made := project("clerk"), "clerk")

    async def failing(prompt_ids, sampling):
        raise MemoryError("no room")

    async def endless(prompt_ids, sampling):
        return scripted.spell("17")[:-1], None

    with Online(made.settings, "clerk") as online:
        with pytest.raises(MemoryError, match="no room"):
            group_of(online, failing)
        with pytest.raises(InputError, match="no end-of-turn token"):
            group_of(online, endless)
        assert len(group_of(online, scripted)) == 2


@pytest.mark.parametrize(
    ("stage", "signal", "message"),
    [
        ("validater", None, "Did you mean 'validator'"),
        ("validator", "reward", "no reward of its own"),
        ("validator", "values", "Did you mean 'value'"),
        ("fixer", None, "must name its checkpoint"),
    ],
)
def test_what_cannot_be_trained_is_refused(project, stage, signal, message):
    with pytest.raises(ConfigError, match=message):
        Online(project("validator").settings, stage, signal)


def test_a_later_stages_prompts_are_exported_and_scored_as_the_workflow_would(project, server):
    made = project("validator")
    made.settings["stages"][1]["model"] = "fixer"
    made.settings["exports"] = {"rl_prompts": ["fixer"]}
    server.reply = lambda model, prompt, seed: WRONG if model == "planner" else f"{seed} {RIGHT}"
    made.grow()
    rows, stored = (
        made.lines("export/round0/prompts/fixer.jsonl"),
        made.table("round0/train/stages/fixer/prompts/*"),
    )
    assert [row["prompt"] for row in rows] == stored["messages"].to_list() and len(rows) == 2
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    reward = TaskRewarder(load_tasks(made.results))
    assert reward(completions=[RIGHT, WRONG], **columns) == [1, 0]
    assert reward(completions=[f"Maybe {RIGHT}"] * 2, **columns | {"open_thought": ["<think>", ""]}) == [0, 1]
    with pytest.raises(InputError, match="one reply cannot score"):
        reward(completions=[RIGHT, WRONG], online_only=[True, True], **columns)
    with pytest.raises(ConfigError, match=r"rollmill\.Online"):
        made.check(exports={"rl_prompts": ["validator"]})
