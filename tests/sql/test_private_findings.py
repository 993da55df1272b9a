"""What the grader learns from the gold reaches no prompt and no training row."""

from dataclasses import replace

import polars as pl
import pytest

from rollmill.core.config import parse_config
from rollmill.core.errors import ConfigError
from rollmill.core.records import Grade, Sample
from rollmill.prompts.templates import ancestor_of, check_templates, choice_variables, variables
from support.chats import with_template
from support.exported import exported
from support.shop import sql_task


def two_stages(**later):
    return parse_config(
        {
            "data": [{"split": "train", "path": "train.jsonl", "databases": "databases"}],
            "models": {"m": {"engine": "transformers", "model": "any"}},
            "stages": [
                {"name": "planner", "model": "m", "prompt": "planner"},
                {"name": "fixer", "model": "m", "prompt": "fixer"} | later,
            ],
        }
    )


@pytest.mark.parametrize("name", ["draft.mistakes", "planner.fragile", "draft.flags", "other_golds"])
def test_a_template_or_a_when_that_names_one_is_refused(tmp_path, name):
    (template := tmp_path / "leak.jinja").write_text(f"{{{{ {name} }}}}")
    for later in ({"prompt": str(template)}, {"when": name}):
        with pytest.raises(ConfigError, match=name.rpartition(".")[2]):
            check_templates(two_stages(**later), {"sql": sql_task("", "").inputs})


def test_they_change_no_variable_so_no_indirect_name_finds_them():
    planner, fixer = two_stages().stages
    ids = dict.fromkeys(("task_id", "stage", "group_id", "sample_id"), "")
    sample = Sample(**ids, index=0, temperature=0, model="", cache_key="", text="", finish_reason="stop")
    task, grade = sql_task("", "SELECT 1"), Grade(**ids, answer="SELECT 2", status="ok")

    def seen(task, grade):
        lineage = [(planner, ancestor_of(sample, grade, "sql"))]
        return variables(task, fixer, None, lineage), choice_variables(task, None, [])

    marked = replace(grade, mistakes=["wrong_table"], fragile=True, flags=["hard_coded"])
    assert seen(task, grade) == seen(replace(task, other_golds=["SELECT 3"]), marked)


def test_no_export_holds_them_but_the_rewards_own_ground_truth(tmp_path, monkeypatch):
    def question(item):
        golds = [f"SELECT price FROM item WHERE id = {item}", "SELECT 'second gold' FROM item"]
        return {"question": f"What does item {item} cost?", "sql": golds, "db_id": "shop"}

    monkeypatch.setattr("support.project.question", question)
    kinds = dict.fromkeys(("sft", "kto", "groups", "gold_sft"), ("planner",))
    project, _, prompts = exported(
        tmp_path / "project",
        with_template(tmp_path, "qwen2_5"),
        exports=kinds | {"tinker": True, "rendered": True},
        grading={"probes": 2},
    )
    grades = project.table("round0/train/stages/planner/grades/*")
    found = set(grades["mistakes"].explode().drop_nulls())
    assert found and grades["fragile"].count()
    assert "second gold" in project.table("tasks")["target_json"][0]

    texts = [path.read_text() for path in project.results.glob("export/**/*.jsonl")]
    assert len(texts) > 5
    for path in project.results.glob("export/**/*.parquet"):
        texts.append(pl.read_parquet(path).drop("reward_model").write_ndjson())
    for private in (*found, "mistakes", "fragile", "second gold"):
        assert not any(private in text for text in (*texts, *prompts)), private
