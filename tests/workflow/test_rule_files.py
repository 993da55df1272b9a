"""A user's Snakefile that gives one of the rules other files."""

import shutil
import sys

import polars as pl
import pytest

from support.cast import by_seed, pipeline
from support.project import CHECKOUT, Project
from support.scripted_server import ScriptedServer


@pytest.fixture
def project(tmp_path):
    with ScriptedServer(by_seed) as server:
        yield Project(tmp_path, **pipeline(server))


def run_with_output(project, rule, old, new):
    """Runs `rule` in a copy of the workflow, in which its output `old` is `new`."""
    shutil.copytree(CHECKOUT / "workflow", project.folder / "workflow")
    shutil.copy(CHECKOUT / "Snakefile", project.folder)
    for file in (project.folder / "workflow/rules").iterdir():
        file.write_text(file.read_text().replace(f"output:\n{old}", f"output:\n{new}"))
    options = ["--configfile", project.write_config().name, "--cores", "1"]
    return project.execute([sys.executable, "-m", "snakemake", rule, *options], check=False)


def test_a_script_writes_the_output_that_its_rule_names(project):
    done = run_with_output(
        project, "prepare", "        tasks=layout.tasks,", '        tasks="elsewhere/tasks.parquet",'
    )
    assert done.returncode == 0, done.stdout
    assert pl.read_parquet(project.folder / "elsewhere/tasks.parquet").height == 2
    assert not (project.results / "tasks.parquet").exists()


def test_an_output_that_the_job_would_not_write_is_refused_before_the_work(project):
    done = run_with_output(
        project, "rl_prompts", "            dag.rl_prompt_files(),", '            "elsewhere.jsonl",'
    )
    assert done.returncode
    assert "Rule rl_prompts declares the output elsewhere.jsonl, which its job does not write" in done.stdout
    assert not (project.results / "export").exists()
