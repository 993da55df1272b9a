"""The shipped profile on real SLURM, with a generate job cancelled half way."""

import re
import subprocess
from collections import Counter

import pytest

from support import fake_vllm, slurm
from support.project import CHECKOUT, Project
from support.tiny_model import make_tiny_model
from support.waiting import cached_rows, wait_until

TASKS, K = 5, 4
FIELDS = "Comment:80,Partition,State,tres-per-job"


@pytest.fixture
def cluster():
    if reason := slurm.why_unavailable():
        pytest.skip(reason)
    with slurm.cluster() as env:
        yield env


def write_profile(folder):
    """With the partitions switched on, as its comments say, and quick polling."""
    profile = (
        (CHECKOUT / "profiles/slurm/config.yaml").read_text().replace("# slurm_partition", "slurm_partition")
    )
    folder.mkdir()
    quick = "slurm-init-seconds-before-status-checks: 1\nseconds-between-status-checks: 1\n"
    (folder / "config.yaml").write_text(profile + quick)


@pytest.mark.slow
def test_a_cancelled_job_is_resubmitted_and_samples_only_the_rest(tmp_path, cluster):
    make_tiny_model(tmp_path / "model")
    write_profile(tmp_path / "profile")
    journal = tmp_path / "journal.jsonl"
    fake = ["--fake-journal", str(journal), "--fake-latency", "4"]
    model = {"engine": "vllm", "model": "model", "command": fake_vllm.COMMAND, "args": fake, "concurrency": 1}
    stage = {"name": "planner", "model": "coder", "prompt": "planner", "k": K}
    project = Project(tmp_path, train=TASKS, models={"coder": model}, stages=[stage])
    target = "results/round0/train/stages/planner/grades/0.parquet"

    with (tmp_path / "output").open("w") as output:
        command = project.snakemake_command(target, "--profile", "profile")
        run = subprocess.Popen(command, cwd=tmp_path, env=cluster, stdout=output, stderr=output)
        try:
            wait_until(lambda: cached_rows(project) >= 2 * K or run.poll() is not None)
            slurm.ask(cluster, "scancel", "--partition=gpu")
            assert run.wait(timeout=600) == 0, (tmp_path / "output").read_text()[-4000:]
        finally:
            run.kill()

    jobs = slurm.ask(cluster, "squeue", "--noheader", "--states=all", "--sort=i", "-O", FIELDS)
    assert [(re.match(r"rule_([a-z]+)", job)[1], *job.split()[1:]) for job in jobs] == [
        ("prepare", "cpu", "COMPLETED", "N/A"),
        ("render", "cpu", "COMPLETED", "N/A"),
        ("generate", "gpu", "CANCELLED", "gres:gpu:1"),
        ("generate", "gpu", "COMPLETED", "gres:gpu:1"),
        ("grade", "cpu", "COMPLETED", "N/A"),
    ]
    assert project.table("round0/train/stages/planner/grades/*").height == TASKS * K
    asked = Counter(choice["seed"] for choice in fake_vllm.read_journal(journal, "choice"))
    assert len(asked) == TASKS * K
    assert asked.total() <= TASKS * K + K  # only the request in flight is sent twice
    assert {start["devices"] for start in fake_vllm.read_journal(journal, "start")} <= {"0", "1"}
    log = (project.results / "logs/generate.round0.train.planner.0.log").read_text()
    first, second = map(int, re.findall(r"(\d+) rows reused", log))
    assert first == 0 and 2 * K <= second < TASKS * K
