"""init, estimate, cache and doctor."""

import os
import re
import shutil

import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.cli.doctor import Doubt, checks
from rollmill.cli.workflow import snakemake_command
from rollmill.core.config import load_config
from rollmill.core.errors import InputError
from rollmill.dag.preflight import check_inputs
from rollmill.rollout.estimate import estimate
from rollmill.store.atomic import write_json
from rollmill.training.weights import cached_weights, link
from support.cast import pipeline, spent
from support.project import Project, question
from support.tiny_model import make_tiny_model


def rollmill(*arguments, code=0, columns=120):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": str(columns)})
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def project(tmp_path, server, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, **pipeline(server))


def test_help_imports_nothing_heavy(project):
    imports = project.rollmill("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stdout
    assert "estimate" in imports
    assert not re.search(
        r"\| +(torch|pyarrow|polars|pydantic|snakemake|duckdb|aiohttp)$", imports, re.MULTILINE
    )


def test_init_writes_a_valid_project_and_overwrites_nothing(tmp_path, monkeypatch):
    rollmill("init", str(tmp_path / "new one"))
    monkeypatch.chdir(tmp_path / "new one")
    check_inputs(load_config("config.yaml"))
    assert (tmp_path / "new one/profiles/slurm/config.yaml").exists()
    (tmp_path / "new one/config.yaml").write_text("mine")
    assert "Kept your config.yaml" in rollmill("init")
    assert (tmp_path / "new one/config.yaml").read_text() == "mine"


def test_run_sets_cores_only_when_the_user_does_not():
    assert "--cores" in snakemake_command(["pairs", "--config", "seed=1"])
    assert "--cores" not in snakemake_command(["-c2"]) + snakemake_command(["--profile", "profiles/slurm"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_run_reads_a_marked_config_and_leaves_no_copy_of_its_keys_in_the_project(project, encoding):
    project.settings["sandbox"] = {"env": {"KEY": "s3cret"}}
    path = project.write_config()
    path.write_text(path.read_text(), encoding=encoding)
    assert "rule prepare" in project.rollmill("run", "--configfile", path.name, "prepare", "-n").stdout
    others = [each for each in project.folder.rglob("*") if each.is_file() and each != path]
    assert not [each for each in others if b"s3cret" in each.read_bytes()]


def test_flags_change_only_the_keys_that_they_name(project):
    project.write_config().rename(project.folder / "config.yaml")
    model = project.settings["stages"][0]["model"]
    stages = f"stages=[{{name: only, model: {model}, prompt: planner, k: 3, when: null}}]"
    flags = ["--config", stages, "pairs=[]", "output=default"]
    project.rollmill("run", "prepare", *flags)
    assert (project.folder / "default").is_dir()
    assert "stage=only" in project.rollmill("run", "-n", *flags, "fuse=false").stdout


def costs(project):
    return [(c.generations, c.cached, c.exact) for c in estimate(load_config(project.write_config()))]


def test_the_estimate_spends_nothing_and_matches_what_is_then_spent(project, server):
    assert costs(project) == [(4, 0, True), (8, 0, False), (16, 0, False)]
    assert spent(server) == {}
    project.grow()
    assert costs(project) == [(4, 4, True), (8, 8, True), (16, 16, True)]
    spent(server)
    project.write_questions("train", map(question, (1, 2, 3)))
    assert costs(project) == [(6, 4, True), (12, 8, False), (24, 16, False)]
    assert re.search(
        r"fixer +≤ 24 +67% +≤ 8 +~ [1-9]", rollmill("estimate", "--configfile", "experiment.yaml")
    )
    project.grow()
    assert spent(server) == {"planner": 2, "validator": 4, "fixer": 8}


def test_the_estimate_counts_a_start_that_one_models_prompts_share_once(project, monkeypatch):
    monkeypatch.setattr("rollmill.rollout.estimate.TASKS_AT_ONCE", 2)
    project.write_questions("train", map(question, (1, 2, 3, 4)))
    rules = "Mind the rules. " * 600
    (project.folder / "late.jinja").write_text(rules + "{{ question }}")
    (project.folder / "early.jinja").write_text("{{ question }}" + rules)
    planner, validator, fixer = project.settings["stages"]
    validator["model"] = "planner"

    def shares(template):
        for stage in (planner, validator, fixer):
            stage |= {"prompt": template, "k": 1}
        project.settings["pairs"] = []
        found = estimate(load_config(project.write_config()))
        return [cost.computed_tokens / cost.prompt_tokens for cost in found]

    assert shares("early.jinja") == pytest.approx([1, 0, 1], abs=0.02)
    assert shares("late.jinja") == pytest.approx([1 / 4, 0, 1 / 4], abs=0.02)
    printed = rollmill("estimate", "--configfile", "experiment.yaml")
    assert "to compute" in printed and re.search(r"planner +4 +0% +4 +1\d,\d+ +3,\d+ *\n", printed)


def test_the_estimate_names_each_seeds_tree_in_full(tmp_path, monkeypatch):
    project = Project(tmp_path, dev=1, rounds=2, train_seeds=[1, 2])
    project.settings |= {
        "models": {"m": {"engine": "transformers", "model": make_tiny_model(tmp_path / "tiny")}},
        "stages": [{"name": "planner", "model": "m", "prompt": "planner"}],
        "arms": {"collab": {"planner": {"method": "sft", "data": "gold"}}},
    }
    monkeypatch.chdir(tmp_path)
    printed = rollmill("estimate", "--configfile", project.write_config().name, columns=80)
    assert "round1-collab.seed2/dev.greedy" in printed and "…" not in printed


def test_pruning_deletes_only_what_is_chosen(project, server):
    project.grow()
    spent(server)
    listed = rollmill("cache")
    planner = re.search(r"(samples/\w+) +planner 1 in round0 +4 ", listed)[1]
    rollmill("cache", "prune")
    rollmill("cache", "prune", "--older-than", "0", "--dry-run")
    assert re.findall(r"\w+/\S+", rollmill("cache", "show")) == re.findall(r"\w+/\S+", listed)
    with pytest.raises(InputError, match="matches 3 namespaces"):
        rollmill("cache", "prune", "samples/")

    fixer = project.table("round0/train/stages/fixer/samples/*")["model"][0]
    os.utime(project.results / "cache/samples" / fixer, (1e9, 1e9))
    assert "Deleted 2 of" in rollmill("cache", "prune", planner, "--older-than", "30")
    project.grow()
    assert spent(server) == {"planner": 4, "fixer": 16}


def test_pruning_spares_a_running_training_and_dates_another_by_its_checkpoints(tmp_path):
    cache = tmp_path / "cache"

    def prune(days):
        return rollmill("cache", "prune", "--cache", str(cache), "--older-than", days)

    def interrupted(workspace):
        (workspace.checkpoints / "state").write_text("step 50")
        assert "a job is training there now" in prune("0")
        os.utime(workspace.root, (1e9, 1e9))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached_weights(cache, "abc", interrupted, label="train.planner")
    assert "Deleted 0 of 1" in prune("1")
    assert re.search(r"unfinished training.*Deleted 1 of 1", prune("0"), re.DOTALL)


def test_pruning_by_age_spares_the_weights_that_a_results_folder_links_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache, far, near = (tmp_path / each for each in ("shared/deep/cache", "a/b/c/results", "shared/deep/run"))

    def weights(key, user=None):
        return cached_weights(
            cache, key, lambda work: (work.output / "training.json").write_text("{}"), label=key, user=user
        )

    def prune(*names):
        rollmill("cache", "prune", *names, "--cache", str(cache), "--older-than", "0")
        return {path.name for path in (cache / "models").iterdir() if path.is_dir()}

    link(far / "models/round1/planner", weights("linked", far))
    write_json(far / "models/round2/planner.json", {"folder": str(weights("below-an-adapter", far))})
    weights("replaced", far)
    weights("of-an-earlier-release")
    link(near / "models/round1/planner", weights("moved", tmp_path / "gone"))
    (near / "models/fetched").mkdir()
    assert prune() == {"linked", "below-an-adapter", "of-an-earlier-release", "moved"}
    shutil.rmtree(far)
    assert prune("models/of-an") == {"moved"}


def test_doctor_passes_a_sound_project_and_names_what_breaks(project, server):
    server.reply = lambda *_: "1"
    arguments = ("doctor", "--configfile", str(project.write_config()))
    assert "FAIL" not in rollmill(*arguments)
    server.models = ["planner", "validator"]
    (project.folder / "databases/shop/shop.sqlite").unlink()
    failures = [line for line in rollmill(*arguments, code=1).splitlines() if line.startswith("FAIL")]
    assert [line.split()[1] for line in failures] == ["tasks", "models.fixer"]


def test_doctor_warns_of_what_it_cannot_confirm(project):
    elsewhere = {"engine": "vllm", "model": "lab/coder", "command": "/opt/absent/vllm serve"}
    project.settings["models"] = dict.fromkeys(project.settings["models"], elsewhere)
    project.write_questions("train", [question(1), question(2) | {"db_id": "lost"}])
    found = {
        check.name: check.run()
        for check in checks(load_config(project.write_config()), on_cluster=True)
        if check.name in ("tasks", "models.planner", "vLLM")
    }
    assert [name for name, finding in found.items() if isinstance(finding, Doubt)] == list(found)
    assert "1 lack their database" in found["tasks"] and "compute nodes" in found["models.planner"]


def test_databases_that_are_still_zipped_are_recognised(project):
    (project.folder / "dev_databases.zip").touch()
    project.settings["data"][0]["databases"] = "dev_databases"
    with pytest.raises(InputError, match=r"Unzip dev_databases\.zip"):
        check_inputs(load_config(project.write_config()))


def test_an_estimate_shows_the_audit_and_refuses_a_run_of_nothing(project, capsys):
    (project.folder / "databases/shop/shop.sqlite").unlink()
    with pytest.raises(InputError, match="No task can run"):
        costs(project)
    assert re.search(r"excluded: missing_database +2", capsys.readouterr().err)


def test_run_keeps_the_separator_before_targets(project):
    planned = project.rollmill(
        "run", "--configfile", project.write_config(), "-n", "-R", "grade", "--", "prepare"
    )
    assert "rule prepare" in planned.stdout and "rule grade" not in planned.stdout


def test_an_estimate_needs_neither_the_model_nor_a_network(project):
    project.settings["models"]["planner"] = {"engine": "vllm", "model": "lab/never-downloaded"}
    output = project.rollmill("estimate", "--configfile", project.write_config(), env={"HF_HUB_OFFLINE": "1"})
    assert re.search(r"planner +4 +0% +4 +[1-9]", output.stdout)
