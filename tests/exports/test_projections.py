import contextlib
import json
import runpy
from dataclasses import replace

import polars as pl
import pytest

from rollmill.core.errors import ConfigError, InputError
from rollmill.core.ids import file_digest
from rollmill.core.plan import RolloutSet, Round
from rollmill.core.task import Task
from rollmill.exports.paths import export_files, gold_sft_files, rl_prompt_files
from rollmill.exports.write import write_exports, write_rl_prompts
from rollmill.store.tables import read_rows, write_rows
from support.chats import renderer_of, with_template
from support.exported import WRONG, exported, item_in, right
from support.project import Project, question, served
from support.scripted_server import LOGPROB, Reply, ScriptedServer
from support.tiny_model import BOS, make_tokenizer

TRAIN = RolloutSet(Round(0), "train")
EVERYTHING = dict.fromkeys(("sft", "kto", "groups", "gold_sft"), ("planner",)) | {
    "tinker": True,
    "rendered": True,
    "mixed_only": True,
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("model"), "qwen2_5")


@pytest.fixture(scope="module")
def run(tmp_path_factory, tokenizer):
    return exported(tmp_path_factory.mktemp("mes résultats"), tokenizer, exports=EVERYTHING, shards=2)


def item_of(row):
    return item_in(str(row.get("prompt") or row["messages"]))


def replies(rows, column="completion"):
    return sorted((item_of(row), row[column][0]["content"]) for row in rows)


def test_exactly_the_listed_files_are_written(run):
    project, config, _ = run
    listed = [*export_files(config, TRAIN), *rl_prompt_files(config), *gold_sft_files(config)]
    listed.append(project.results / "export/README.md")
    written = [*project.results.glob("export/**/*"), *project.results.glob("rl_*")]
    assert sorted(listed) == sorted(path for path in written if path.is_file())


def test_pairs_trace_back_to_their_samples_and_tinker_gets_the_same(run):
    project = run[0]
    samples = dict(project.table("round0/train/stages/planner/samples/*")["sample_id", "text"].rows())
    pairs = project.lines("export/round0/pairs/plans.jsonl")
    assert set(replies(pairs, "chosen")) == {(1, right(1)), (3, right(3))}
    for pair, row in zip(pairs, project.lines("export/round0/pairs/tinker/plans.jsonl"), strict=True):
        for side in ("chosen", "rejected"):
            assert pair[side] == [{"role": "assistant", "content": samples[pair[f"{side}_id"]]}]
        assert (pair["margin"], pair["cross_prompt"], len(pair["chosen_leaves"])) == (1, False, 1)
        assert row["comparison"][f"completion_{row['label']}"] == pair["chosen"]


def test_no_empty_or_cut_off_reply_is_a_target(run):
    project = run[0]
    assert replies(project.lines("export/round0/sft/planner.jsonl")) == [(1, right(1)), (3, right(3))]
    labelled = project.lines("export/round0/kto/planner.jsonl")
    assert replies(row for row in labelled if row["label"]) == [(1, right(1)), (3, right(3))]
    assert replies(row for row in labelled if not row["label"]) == [(1, WRONG), (2, WRONG), (3, WRONG)]


def test_groups_hold_the_sampled_ids_under_a_mask(run, tokenizer):
    project, _, sent = run
    renderer, rows = renderer_of(tokenizer), project.lines("export/round0/groups/planner.jsonl")
    sampled = dict(project.table("round0/train/stages/planner/samples/*")["sample_id", "token_ids"].rows())
    assert sorted(row["advantage"] for row in rows) == [-0.25] * 6 + [0] * 4 + [0.75] * 2
    cut_off = [row for row in rows if row["finish_reason"] == "length"]
    assert [(row["reward"], row["sound"], row["advantage"]) for row in cut_off] == [(1, False, -0.25)] * 2
    for row in rows:
        reply, start = sampled[row["sample_id"]], row["loss_mask"].index(1)
        assert renderer.decode(row["token_ids"][:start]) in sent
        assert (row["token_ids"][start:], row["loss_mask"][start:]) == (reply, [1] * len(reply))
        assert row["logprobs"] == [0] * start + [LOGPROB] * len(reply)


def test_a_group_whose_only_right_reply_is_cut_off_is_constant(tmp_path, tokenizer):
    def script(model, prompt, seed):
        return Reply(right(1), "length") if seed % 2 else WRONG

    project, _, _ = exported(tmp_path, tokenizer, script=script, train=1, exports={"mixed_only": True})
    rows = project.lines("export/round0/groups/planner.jsonl")
    assert sorted((row["reward"], row["advantage"]) for row in rows) == [(0, 0), (0, 0), (1, 0), (1, 0)]
    assert project.lines("export/round0/rl/train_prompts.jsonl") == []


def test_rl_prompts_are_what_was_sent_and_mixed_ones_a_subset(run, tokenizer):
    project, _, sent = run
    rows = project.lines("export/rl/train_prompts.jsonl")
    assert {renderer_of(tokenizer).render(row["prompt"]) for row in rows} == {
        prompt for prompt in sent if item_in(prompt) != 5
    }
    assert "golden" not in str(rows)
    assert project.lines("export/round0/rl/train_prompts.jsonl") == [row for row in rows if item_of(row) != 2]


def test_verls_files_score_an_answer_on_their_own(run):
    folder = run[0].results / "export/rl"
    compute_score = runpy.run_path(folder / "compute_score.py")["compute_score"]
    row = pl.read_parquet(folder / "train.parquet").row(0, named=True)
    truth, extra = row["reward_model"]["ground_truth"], row["extra_info"]
    scores = [compute_score(row["data_source"], sql, truth, extra) for sql in (right(item_of(row)), WRONG)]
    assert [each["score"] for each in scores] == [1, 0]


def test_gold_rows_answer_with_the_gold(run):
    expected = [(item, f"```sql\n{question(item)['sql']}\n```") for item in (1, 2, 3)]
    assert replies(run[0].lines("export/gold/planner.jsonl")) == expected


def test_the_manifest_identifies_files_models_and_data(run):
    project, config, _ = run
    folder = project.results / "export/round0"
    written = (folder / "manifest.json").read_bytes()
    manifest = json.loads(written)
    fingerprint = project.table("round0/train/stages/planner/samples/*")["model"][0]
    assert (manifest["models"]["planner"]["fingerprint"], manifest["rule"]) == (fingerprint, "standard")
    assert manifest["models"]["planner"]["name"] == project.settings["models"]["m"]["served_name"]
    assert manifest["data"]["files"] == {"train.jsonl": file_digest(project.folder / "train.jsonl")}
    assert manifest["data"]["contents"]["shop"] and manifest["versions"]["rollmill"]
    assert all(file_digest(folder / name) == entry["digest"] for name, entry in manifest["files"].items())
    groups = manifest["files"]["groups/planner.jsonl"]
    assert (groups["rows"], groups["groups"], groups["constant_groups"]) == (12, 3, 1)
    with contextlib.chdir(project.folder):
        write_exports(config, TRAIN)
    assert (folder / "manifest.json").read_bytes() == written


def test_held_out_and_untrainable_tasks_reach_no_file(tmp_path, tokenizer):
    project, config, _ = exported(tmp_path, tokenizer, exports=EVERYTHING)
    path = project.results / "tasks.parquet"
    write_rows(path, Task, [replace(t, trainable=item_in(t.question) != 1) for t in read_rows(path, Task)])
    write_exports(config, TRAIN)
    write_rl_prompts(config)
    for file in project.results.glob("export/**/*.jsonl"):
        text = file.read_text()
        assert [f"item {item} cost" in text for item in (1, 3, 5)] == [False, True, False], file
    with pytest.raises(InputError, match="'dev' is held out"):
        write_exports(config, RolloutSet(Round(0), "dev"))


def test_constant_groups_can_be_dropped_and_advantages_scaled(tmp_path, tokenizer, capsys):
    exports = {"groups": ["planner"], "drop_constant_groups": True, "scale_advantages": True}
    project, _, _ = exported(tmp_path, tokenizer, exports=exports, minimal=True)
    rows = project.lines("export/round0/groups/planner.jsonl")
    assert sorted(abs(row["advantage"]) for row in rows) == pytest.approx([0.5] * 6 + [1.5] * 2)
    assert all(row["retokenized"] and row["logprobs"] is None for row in rows)
    assert "1 of 3 groups are constant (left out)" in capsys.readouterr().err


def test_a_long_prompt_is_counted_with_the_setting_that_keeps_it(tmp_path, tokenizer, capsys):
    project, _, _ = exported(tmp_path, tokenizer, stage={"system": "~" * 1500}, exports={"check": ["dpo"]})
    entry = json.loads((project.results / "export/round0/manifest.json").read_text())["files"][
        "pairs/plans.jsonl"
    ]
    assert entry["over_max_length"] == entry["checks"]["dpo"]["dropped"] == entry["rows"] > 0
    assert entry["checks"]["dpo"]["longest"] <= entry["longest"] + 4
    assert f"Train with max_length={entry['longest'] + 4}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "reason"), [("llama3_2", "prints the date"), ("deepseek_r1_distill", "differently")]
)
def test_templates_that_a_trainer_would_apply_differently_are_reported(tmp_path, template, reason, capsys):
    def thinker(model, prompt, seed):
        return f"Hm.</think>{right(item_in(prompt)) if seed % 2 else WRONG}"

    exported(tmp_path, with_template(tmp_path / "model", template), script=thinker)
    assert reason in capsys.readouterr().err


def test_a_bare_format_gets_strings_without_bos_even_with_no_tokenizer(tmp_path):
    project, _, sent = exported(
        tmp_path, None, model={"chat_format": "llama3"}, exports={"gold_sft": ["planner"]}
    )
    for name in ("round0/pairs/rendered/plans", "rl/rendered/planner", "gold/rendered/planner"):
        row = project.lines(f"export/{name}.jsonl")[0]
        assert "<|begin_of_text|>" + row["prompt"] in sent
    assert row["completion"].endswith("```<|eot_id|>")
    assert isinstance(project.lines("export/round0/pairs/plans.jsonl")[0]["prompt"], list)


def test_an_overriding_template_gets_strings_without_bos(tmp_path):
    template = with_template(tmp_path / "other", "llama3") / "chat_template.jinja"
    project, _, sent = exported(
        tmp_path, make_tokenizer(tmp_path / "model"), model={"chat_template": template}
    )
    assert BOS + project.lines("export/round0/pairs/rendered/plans.jsonl")[0]["prompt"] in sent


def test_a_critique_is_scored_by_value_and_imitated_only_if_true(tmp_path, tokenizer):
    def script(model, prompt, seed):
        if "CRITIC" in prompt:
            return ["Bad id. Conclude: incorrect.", "Lucky. Conclude: correct.", "Hm. Conclude: incorrect."][
                seed % 3
            ]
        return right(item_in(prompt)) if "Bad id" in prompt or "Lucky" in prompt else WRONG

    stages = [
        {"name": "planner", "model": "m", "prompt": "planner"},
        {
            "name": "critic",
            "model": "m",
            "prompt": "validator",
            "output": "critique",
            "k": 3,
            "system": "CRITIC",
        },
        {"name": "fixer", "model": "m", "prompt": "fixer"},
    ]
    pairs = [{"name": "fixes", "stage": "fixer", "within": "draft"}]
    exports = {"groups": ["critic"], "sft": ["critic"], "sft_per_group": 3}
    project, _, _ = exported(
        tmp_path, tokenizer, script=script, train=1, stages=stages, pairs=pairs, exports=exports
    )
    rewards = {
        row["messages"][-1]["content"][:2]: row["reward"]
        for row in project.lines("export/round0/groups/critic.jsonl")
    }
    assert rewards == {"Ba": 1, "Lu": 1, "Hm": 0}
    raised = [row for row in project.lines("export/round0/groups/critic.jsonl") if row["advantage"] > 0]
    assert [row["messages"][-1]["content"][:2] for row in raised] == ["Ba"]
    assert replies(project.lines("export/round0/sft/critic.jsonl")) == [(1, "Bad id. Conclude: incorrect.")]
    assert {row["cross_prompt"] for row in project.lines("export/round0/pairs/fixes.jsonl")} == {True}


@pytest.mark.parametrize(("template", "segments"), [("qwen2_5", 1), ("qwen3", 2)])
def test_episodes_give_a_line_a_segment_and_stay_out_of_rl_prompts(tmp_path, template, segments, capsys):
    def script(model, prompt, seed):
        if "SELECT 7 AS probe" not in prompt:
            return "<think>\nLook.\n</think>\n\n```sql\nSELECT 7 AS probe\n```"
        return f"Final SQL query:\n```sql\n{right(item_in(prompt))}\n```"

    folder = with_template(tmp_path / "model", template)
    with ScriptedServer(script, tokenizer=folder) as server:
        stages = [
            {"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 3, "families": ["deep"]},
            {"name": "planner", "model": "m", "prompt": "planner", "families": ["quick"]},
        ]
        models = {"m": served(server, model=folder, chat_format=None)}
        project = Project(tmp_path, models=models, stages=stages, exports={"sft": ["agent"]})
        project.write_questions(
            "train", [question(1) | {"family": "deep"}, question(2) | {"family": "quick"}]
        )
        project.grow("all")
        rows = project.lines("export/round0/groups/agent.jsonl")
        assert [(row["segment"], row["reward"]) for row in rows] == [(each, 1) for each in range(segments)]
        learned = [
            token
            for row in rows
            for token, mask in zip(row["token_ids"], row["loss_mask"], strict=True)
            if mask
        ]
        written = [message["content"] for message in rows[0]["messages"] if message["role"] == "assistant"]
        assert renderer_of(folder).decode(learned) == "".join(f"{text}<|im_end|>" for text in written)
        assert [
            row["completion"][0]["content"] for row in project.lines("export/round0/sft/agent.jsonl")
        ] == written
        assert [row["family"] for row in project.lines("export/rl/train_prompts.jsonl")] == ["quick"]
        said = capsys.readouterr().err
        assert "1 RL prompts (quick 1)" in said and "left out as many-turn: deep 1" in said


@pytest.mark.parametrize(
    ("server", "retokenized", "warning"),
    [
        ({"minimal": True}, [True], "no token ids for 1 samples"),
        ({}, [False], None),
        ({"context_length": 8}, [], "1 samples have no line"),
    ],
)
def test_episodes_without_sampled_ids_are_reported(tmp_path, tokenizer, server, retokenized, warning, capsys):
    with ScriptedServer(lambda *_: WRONG, tokenizer=tokenizer, **server) as scripted:
        models = {"m": served(scripted, model=tokenizer, logprobs=False)}
        stages = [{"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 2}]
        project = Project(tmp_path, train=1, models=models, stages=stages)
        project.grow("all")
    assert [row["retokenized"] for row in project.lines("export/round0/groups/agent.jsonl")] == retokenized
    warnings = [line for line in capsys.readouterr().err.splitlines() if "agent.jsonl" in line][1:]
    assert [warning in line for line in warnings] == ([True] if warning else [])


def test_families_narrow_the_rl_prompts(tmp_path):
    with ScriptedServer(lambda *_: WRONG) as server:
        stages = [
            {"name": name, "model": "m", "prompt": "planner", "families": [name]} for name in ("easy", "hard")
        ]
        project = Project(
            tmp_path, models={"m": served(server)}, stages=stages, exports={"families": ["hard"]}
        )
        project.write_questions("train", [question(1) | {"family": "easy"}, question(2) | {"family": "hard"}])
        project.grow("all")
        for name, items in {"train_prompts": [2], "stages/easy": [], "stages/hard": [2]}.items():
            assert list(map(item_of, project.lines(f"export/rl/{name}.jsonl"))) == items
        project.settings["exports"] = {"families": ["hart"]}
        with pytest.raises(ConfigError, match="Did you mean 'hard'"):
            project.grow("all")
