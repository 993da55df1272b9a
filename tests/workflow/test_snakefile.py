"""The real Snakefile: one full run, then what it would and would not do again."""

import copy
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from rollmill import TaskRewarder, load_tasks
from support.cast import PAIR_SETS, by_seed, pipeline, spent
from support.project import CHECKOUT, Project, question
from support.scripted_server import ScriptedServer


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path_factory.mktemp("run") / "mon projet é", train=3, dev=1, **pipeline(server))
        broken = question(4) | {"sql": "SELECT golden FROM no_such_table"}
        project.write_questions("train", [*map(question, (1, 2, 3)), broken, question(4) | {"db_id": "lost"}])
        shutil.copy(CHECKOUT / "src/rollmill/environments/sql/templates/fixer.jinja", project.folder)
        project.settings["stages"][2]["prompt"] = "fixer.jinja"
        project.output, project.requests = project.snakemake().stdout, server.requests
    return project


@pytest.fixture
def project(finished):
    """For dry runs with other settings."""
    changed = copy.copy(finished)
    changed.settings = copy.deepcopy(finished.settings)
    return changed


def planned(project, *arguments):
    """Jobs by rule."""
    output = project.run(*arguments, "-n", "--quiet", "rules").stdout
    return {rule: int(count) for rule, count in re.findall(r"^(\S+) +(\d+)$", output, re.MULTILINE)}


def test_every_runnable_task_has_every_leaf_and_the_others_have_reasons(finished):
    assert [len(line["trajectories"]) for line in finished.lines("round0/train/trajectories.jsonl")] == [
        8
    ] * 3
    assert len(finished.lines("round0/dev/trajectories.jsonl")) == 1
    reasons = finished.table("tasks")["excluded"].drop_nulls()
    assert [reason.partition(":")[0] for reason in reasons] == ["gold_error", "missing_database"]
    assert not any("item 4" in request["prompt"] for request in finished.requests)


def test_the_gold_reaches_no_prompt(finished):
    assert "golden" in finished.table("tasks")["target_json"][0]
    assert len(finished.requests) == 4 * (1 + 2 + 4)
    assert not any("golden" in request["prompt"] for request in finished.requests)


def test_rl_prompts_are_what_the_first_stage_sent_for_train_only(finished):
    exported = [row["prompt"] for row in finished.lines("export/rl/train_prompts.jsonl")]
    rendered = {f"<|im_start|>user\n{m['content']}<|im_end|>\n<|im_start|>assistant\n" for (m,) in exported}
    planner = {request["prompt"] for request in finished.requests if request["model"] == "planner"}
    assert len(exported) == 3
    assert rendered == {prompt for prompt in planner if "item 5" not in prompt}


def test_exported_pairs_prefer_the_right_answer_and_hold_no_dev_task(finished):
    train = {task.task_id for task in load_tasks(finished.results, "train")}
    for pair_set in PAIR_SETS:
        assert {
            row["task_id"] for row in finished.lines(f"export/round0/pairs/{pair_set['name']}.jsonl")
        } <= train
    fixes = finished.lines("export/round0/pairs/fixer.jsonl")
    assert len(fixes) == 3 * 4
    assert all(
        "price" in row["chosen"][0]["content"] and "name" in row["rejected"][0]["content"] for row in fixes
    )


def test_the_reward_equals_the_workflows_on_every_sample(finished):
    stages = "round0/train/stages/*"
    graded = finished.table(f"{stages}/grades/*").drop_nulls("reward")
    graded = graded.join(finished.table(f"{stages}/samples/*").select("sample_id", "text"), on="sample_id")
    reward = TaskRewarder(load_tasks(finished.results, "train"))
    scores = reward(prompts=[""] * 30, completions=list(graded["text"]), task_id=list(graded["task_id"]))
    assert scores == list(graded["reward"])
    assert set(scores) == {0, 1}


def test_the_run_ends_with_its_summary(finished):
    assert json.loads((finished.results / "summary.json").read_text())
    assert "report.html" in finished.output[-3000:]
    assert "0 rows reused, 6 new" in (finished.results / "logs/generate.round0.train.0.log").read_text()


def test_a_second_run_does_nothing_even_with_the_server_elsewhere(project):
    project.settings["models"]["planner"] |= {"url": "http://127.0.0.1:1", "concurrency": 2}
    assert "Nothing to be done" in project.run().stdout


def test_a_new_pair_rule_reruns_no_rollout_job(project):
    project.settings["pairs"][0]["max_per_group"] = 1
    jobs = planned(project)
    assert jobs["choose_pairs"] == 1
    assert not {"generate", "grade"} & jobs.keys()


def test_grades_are_made_again_without_sampling(project):
    jobs = planned(project, "--forcerun", "grade")
    assert jobs["grade"] == 2 and "generate" not in jobs


def test_with_a_job_for_each_stage_a_change_reruns_from_its_stage(tmp_path, server):
    project = Project(tmp_path, train=1, fuse=False, **pipeline(server))
    template = shutil.copy(CHECKOUT / "src/rollmill/environments/sql/templates/fixer.jinja", tmp_path)
    project.settings["stages"][2]["prompt"] = "fixer.jinja"
    project.run("rollouts")
    Path(template).write_text("{{ question }} {{ critique }}")
    assert planned(project)["generate"] == 1
    project.settings["models"]["validator"]["revision"] = "2"
    assert planned(project)["generate"] == 2


def test_a_stages_table_as_the_target_samples_no_later_stage(tmp_path, server):
    project = Project(tmp_path, **pipeline(server))
    target = "results/round0/train/stages/planner/grades/0.parquet"
    project.snakemake(target)
    assert spent(server) == {"planner": 4}


def test_a_changed_database_is_audited_again(project):
    database = project.folder / "databases/shop/shop.sqlite"
    before = database.stat()
    try:
        database.touch()
        assert "prepare" in planned(project)
    finally:
        os.utime(database, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_without_snakemakes_memory_no_stale_result_is_trusted(project, tmp_path):
    project.folder = shutil.copytree(
        project.folder, tmp_path / "copy", ignore=shutil.ignore_patterns(".snakemake")
    )
    project.settings["stages"][0]["k"] = 3
    assert planned(project)["generate"] == 2


def test_one_step_can_be_forced_alone(project):
    assert planned(project, "--forcerun", "grade", "--until", "grade") == {"grade": 2, "total": 2}


def test_rl_prompts_need_no_model(project):
    assert planned(project, "rl_prompts", "--forceall").keys() == {"prepare", "rl_prompts", "total"}


def test_a_model_without_files_has_no_job_to_fetch_them(project):
    assert "fetch_model" not in planned(project, "--forceall")


def test_a_dry_run_shows_every_job_without_a_model_or_a_file_written(tmp_path):
    stage = {"name": "solo", "model": "absent", "prompt": "planner"}
    project = Project(
        tmp_path, dev=1, shards=3, models={"absent": {"model": "no/such-model"}}, stages=[stage]
    )
    dag = project.snakemake("--dag", env={"PYTHONPROFILEIMPORTTIME": "1"}).stdout
    assert dag.count('label = "generate') == 6
    assert not re.search(r"\| +(torch|transformers|aiohttp|huggingface_hub)$", dag, re.MULTILINE)
    assert not project.results.exists()


def test_a_config_mistake_is_one_line_and_the_demo_fills_no_gap(project):
    shutil.copy(CHECKOUT / "config.yaml", project.folder)
    project.settings["stages"][0]["model"] = "small"
    failed = project.snakemake(check=False)
    assert failed.returncode != 0
    (line,) = failed.stdout.strip().splitlines()
    assert line.startswith("rollmill: stages[0].model: there is no model named 'small'.")


def test_rl_prompts_of_a_held_out_split_are_refused(project):
    project.settings["data"] = project.settings["data"][1:]
    failed = project.run("rl_prompts", "-n", check=False)
    assert failed.returncode != 0
    assert "Held-out splits are never exported" in failed.stdout and "Traceback" not in failed.stdout
