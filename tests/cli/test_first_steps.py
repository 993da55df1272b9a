"""init, try, and what doctor learns from the first prompts."""

import json
import re
import sys

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core import progress
from rollmill.core.config import load_config
from rollmill.core.plan import Plan
from rollmill.dag.preflight import check_inputs
from rollmill.engines import availability
from rollmill.rollout.generate import generate, starts_cached
from rollmill.rollout.shard import shards
from support.cast import by_seed, pipeline, spent
from support.project import CHECKOUT, Project
from support.scripted_server import Reply, ScriptedServer
from support.tiny_model import CONTEXT_LENGTH, make_tiny_model, make_tokenizer


def rollmill(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "120"})
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def project(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, train=4, dev=1, **pipeline(server))


@pytest.mark.parametrize("example", ["sql", "agents", "environment"])
def test_each_example_is_a_whole_project(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rollmill("init", "--example", example)
    check_inputs(load_config("config.yaml"))
    assert (tmp_path / "config.yaml").read_text().count("$schema=config.schema.json") == 1
    assert (tmp_path / "config.schema.json").exists()


def test_plain_snakemake_works_in_a_new_folder_and_has_no_lints(project):
    rollmill("init")
    snakemake = [sys.executable, "-m", "snakemake"]
    planned = project.execute(
        [*snakemake, "-n", "--profile", "profiles/slurm", "--config", "shards=2"]
    ).stdout
    assert "rule generate" in planned and "shard=1" in planned
    assert "in a good condition" in project.execute([*snakemake, "--lint"]).stdout


def test_the_schema_accepts_every_example_and_marks_mistakes():
    schema = jsonschema.Draft202012Validator(json.loads((CHECKOUT / "config.schema.json").read_text()))
    for path in [CHECKOUT / "config.yaml", *CHECKOUT.glob("examples/**/*.yaml")]:
        if path.name != "solutions.yaml":
            schema.validate(yaml.safe_load(path.read_text()))
    wrong = yaml.safe_load((CHECKOUT / "config.yaml").read_text())
    wrong["stages"][0] |= {"k": 0, "temprature": 1}
    assert {error.json_path for error in schema.iter_errors(wrong)} == {"$.stages[0]", "$.stages[0].k"}


@pytest.mark.parametrize("selection", [{}, {"limit": 2}, {"sample": 3}], ids=str)
def test_try_prints_what_was_sent_and_the_full_run_reuses_it(project, server, selection):
    project.settings["data"][0] |= selection
    printed = rollmill("try", "--configfile", project.write_config(), "--tasks", 1, "--every-prompt")
    assert all(request["prompt"].strip() in printed for request in server.requests)
    assert printed.count("correct, reward 1") == printed.count("wrong result, reward 0") == 5
    assert spent(server) == {"planner": 2, "validator": 4, "fixer": 8}
    assert not (project.results / "tasks.parquet").exists()
    project.grow()
    tasks = project.table("tasks").height - 1
    assert spent(server) == {"planner": 2 * tasks, "validator": 4 * tasks, "fixer": 8 * tasks}


def test_a_job_starts_cached_when_every_sample_of_its_first_stage_is(project):
    def is_cached(*stages):
        config = load_config(project.write_config())
        return starts_cached(next(shards(config, Plan(config).trees[0])), stages)

    project.grow()
    assert is_cached("fixer")
    project.settings["stages"][2]["temperature"] = 0.1
    assert not is_cached("fixer")
    assert is_cached("planner", "validator", "fixer")
    project.settings["stages"][0]["k"] += 1
    assert not is_cached("planner", "validator", "fixer")


def test_a_long_generate_job_checks_some_answers_before_the_grade_job(project, server, monkeypatch):
    project.grow()
    monkeypatch.setattr("rollmill.rollout.generate.SPOT_CHECK_AFTER_S", 0)
    monkeypatch.setattr(progress, "_state", state := progress.JobState())
    answer = server.reply

    def stall_until_checked(model, prompt, seed):
        """The last task's replies come late, so the job is still at work when the others are checked."""
        return Reply(answer(model, prompt, seed), latency_s=5 if "item 4" in prompt else 0)

    server.reply = stall_until_checked
    project.settings["stages"][0]["temperature"] = 0.1
    config = load_config(project.write_config())
    generate(next(shards(config, Plan(config).trees[0])), ["planner"])
    counts = state.counts["planner"]
    assert counts["drawn"] == 8 and counts["graded"] == 2 * counts["right"] > 0


def findings(project, code):
    lines = rollmill("doctor", "--configfile", project.write_config(), code=code).splitlines()
    return "\n".join(line for line in lines if line.startswith(("FAIL", "warn")))


def test_doctor_renders_every_stage(project):
    (project.folder / "fix.jinja").write_text("{{ draft.sql + 1 }}")
    project.settings["stages"][2]["prompt"] = "fix.jinja"
    assert re.match(r"FAIL +prompts .*fix", findings(project, 1))
    assert not project.results.exists()


def test_doctor_reads_the_corrections(project):
    (project.folder / "corrections.csv").write_text("task_id,drop\nunheard-of,yes\n")
    project.settings["audit"] = {"corrections": "corrections.csv"}
    assert "unheard-of" in findings(project, 1)


@pytest.mark.parametrize(
    ("context", "code", "words"), [(8, 1, "no room"), (600, 0, "less than its `max_tokens`")]
)
def test_doctor_holds_the_prompts_against_the_servers_context(tmp_path, monkeypatch, context, code, words):
    monkeypatch.chdir(tmp_path)
    with ScriptedServer(by_seed, context_length=context, models=("planner", "validator", "fixer")) as server:
        assert words in findings(Project(tmp_path, **pipeline(server)), code)


@pytest.mark.parametrize(
    ("settings", "code", "finding"),
    [
        ({"context_length": CONTEXT_LENGTH}, 0, "^$"),
        ({"context_length": CONTEXT_LENGTH + 1}, 1, "FAIL +models.fixer .*holds 8,192 tokens"),
        ({"gpus": 1}, 1, "FAIL +models.fixer .*built for the CPU alone"),
        (
            {"engine": "vllm", "command": "true", "gpus": 0, "context_length": CONTEXT_LENGTH + 1},
            0,
            "warn +models.fixer .*holds 8,192 tokens",
        ),
    ],
)
def test_doctor_asks_of_a_local_model_only_what_it_can_give(project, monkeypatch, settings, code, finding):
    monkeypatch.setattr(availability, "version", lambda _: "2.13.0+cpu")
    model = {"engine": "transformers", "model": str(make_tiny_model(project.folder / "tiny"))}
    project.settings["models"]["fixer"] = model | settings
    assert re.search(finding, " ".join(findings(project, code).split()))


def test_doctor_holds_the_prompts_against_a_local_models_own_context(project):
    project.settings["models"]["fixer"] = {
        "engine": "transformers",
        "model": str(make_tiny_model(project.folder / "tiny")),
    }
    project.settings["stages"][2]["max_tokens"] = CONTEXT_LENGTH
    assert "of the context's 8,192 tokens" in findings(project, 0)


def test_doctor_finds_a_server_with_another_chat_template(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_tokenizer(folder := tmp_path / "tokenizer")
    other = "{% for each in messages %}Q: {{ each.content }}{% endfor %} A:"
    with ScriptedServer(by_seed, tokenizer=folder, chat_template=other) as server:
        project = Project(tmp_path, **pipeline(server))
        project.settings["models"]["fixer"] |= {"model": str(folder), "chat_format": None}
        assert re.match(r"FAIL +models.fixer .*parity failed", findings(project, 1))
