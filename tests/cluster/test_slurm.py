"""The shipped profile on real SLURM, and what goes wrong there."""

import json
import re
import shlex
import shutil
import signal
import subprocess
from collections import Counter

import pytest
import yaml

from support import fake_vllm, slurm
from support.manual import blocks
from support.project import CHECKOUT, Project, question
from support.tiny_model import make_tiny_model
from support.waiting import cached_rows, wait_until

pytestmark = pytest.mark.slow

TASKS, K = 5, 4
SAMPLES = "results/round0/train/stages/planner/samples/0.parquet"
FIELDS = "Comment:80,Partition,State,tres-per-job"


@pytest.fixture
def cluster(request):
    if reason := slurm.why_unavailable():
        pytest.skip(reason)
    with slurm.cluster(**getattr(request, "param", {})) as env:
        yield env


def write_profile(folder):
    """With the partitions switched on, as its comments say, and quick polling."""
    profile = (
        (CHECKOUT / "profiles/slurm/config.yaml").read_text().replace("# slurm_partition", "slurm_partition")
    )
    folder.mkdir()
    quick = profile.replace("status-checks: 10", "status-checks: 1") + "seconds-between-status-checks: 1\n"
    (folder / "config.yaml").write_text(quick)


def vllm_project(folder, latency_s, **model):
    make_tiny_model(folder / "model")
    write_profile(folder / "profile")
    fake = ["--fake-journal", str(folder / "journal.jsonl"), "--fake-latency", str(latency_s)]
    model |= {
        "engine": "vllm",
        "model": "model",
        "command": fake_vllm.COMMAND,
        "args": fake,
        "concurrency": 1,
    }
    stage = {"name": "planner", "model": "coder", "prompt": "planner", "k": K}
    return Project(folder, train=TASKS, models={"coder": model}, stages=[stage])


def submitted(cluster):
    """Each job's rule or group, partition, state and GPUs, in the order of submission."""
    jobs = slurm.ask(cluster, "squeue", "--noheader", "--states=all", "--sort=i", "-O", FIELDS)
    return [(re.match(r"(?:rule_)?([a-z]+)", job)[1], *job.split()[1:]) for job in jobs]


def test_bird_on_a_cluster_as_the_manual_says(tmp_path, cluster):
    project = Project(tmp_path, train=0)
    for split, numbers in {"train": (1, 2), "dev": (5,)}.items():
        shutil.copytree(tmp_path / "databases", tmp_path / f"bird/{split}/{split}_databases")
        rows = [
            {"db_id": "shop", "question": row["question"], "evidence": "", "SQL": row["sql"]}
            for row in map(question, numbers)
        ]
        (tmp_path / f"bird/{split}/{split}.json").write_text(json.dumps(rows))
    (vllm := tmp_path / "vllm-env/bin/vllm").parent.mkdir(parents=True)
    fake = "--fake-reply 'SELECT price FROM item WHERE id = 1 + {seed} % 2'"
    fake += f" --fake-journal {shlex.quote(str(tmp_path / 'journal'))}"
    vllm.write_text(f'#!/bin/sh\nexec {shlex.join(fake_vllm.COMMAND[:-1])} "$@" {fake}\n')
    vllm.chmod(0o755)
    make_tiny_model(tmp_path / "model")
    settings = yaml.safe_load((CHECKOUT / "examples/bird.yaml").read_text()) | {"shards": 1}
    settings["models"]["coder"]["model"] = "model"
    settings["evaluation"] = {"sampled": False}
    for recipe in settings["train"].values():
        recipe["gpus"] = 0  # torch would look for a real one

    project.rollmill("init")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    shutil.rmtree(tmp_path / "profiles/slurm")
    write_profile(tmp_path / "profiles/slurm")
    (steps,) = (each for each in blocks("docs/running.md", "sh") if "--cluster" in each)
    *_, run, status = (project.rollmill(*line.split()[1:], env=cluster).stdout for line in steps.splitlines())

    assert "report.html" in run and "Finished in" in status
    pairs = project.lines("export/round0/pairs/planner-indep.jsonl")
    assert len({pair["task_id"] for pair in pairs}) == 2
    assert [job for job in submitted(cluster) if job[1] != "cpu" and job[0] != "train"] == [
        ("generate", "gpu", "COMPLETED", "gres:gpu:1")
    ] * 3
    starts = fake_vllm.read_journal(tmp_path / "journal", "start")
    assert [("--lora-modules" in each["argv"], each["argv"][1]) for each in starts] == [
        (is_trained, str(tmp_path / "model")) for is_trained in (False, False, True)
    ]


def test_the_queue_is_spared_cached_and_hopeless_jobs(tmp_path, cluster):
    project = vllm_project(tmp_path, latency_s=0)
    (tmp_path / "faulty.jinja").write_text(
        "{{ question }} {{ 1 // (question | length - question | length) }}"
    )
    project.settings["stages"].append({"name": "fixer", "model": "coder", "prompt": "faulty.jinja"})
    project.settings["fuse"] = False
    project.run(SAMPLES, env={"CUDA_VISIBLE_DEVICES": "0"})
    (tmp_path / SAMPLES).unlink()

    profile = tmp_path / "profile/config.yaml"
    profile.write_text(profile.read_text().replace("  generate:\n", "  generate:\n    qos: gpus\n"))

    failed = project.snakemake("rollouts", "--profile", "profile", "--verbose", env=cluster, check=False)

    assert re.findall(r"sbatch call: .*?(--qos=\S*|$)", failed.stdout, re.MULTILINE) == ["", "", "--qos=gpus"]

    assert failed.returncode and "faulty.jinja" in failed.stdout.rpartition("rollmill: ")[2]
    assert submitted(cluster) == [
        ("generate", "cpu", "COMPLETED", "N/A"),
        ("grade", "cpu", "COMPLETED", "N/A"),
        ("generate", "gpu", "FAILED", "gres:gpu:1"),
    ]


def test_a_job_for_all_stages_regrades_without_a_gpu_and_gets_one_for_a_missing_sample(tmp_path, cluster):
    project = vllm_project(tmp_path, latency_s=0)
    project.settings["stages"].append({"name": "fixer", "model": "coder", "prompt": "fixer", "k": 1})
    project.run("rollouts", env={"CUDA_VISIBLE_DEVICES": "0"})
    arguments = ("--profile", "profile", "--retries", 0, "--until", "generate")

    project.settings["grading"] = {"timeout_s": 77}
    project.run("prepare")
    project.snakemake(*arguments, env=cluster)
    assert submitted(cluster) == [("generate", "cpu", "COMPLETED", "N/A")]

    project.settings["stages"][1]["k"] = 2
    project.snakemake(*arguments, env=cluster)
    assert submitted(cluster)[1:] == [
        ("generate", "cpu", "FAILED", "N/A"),
        ("generate", "gpu", "COMPLETED", "gres:gpu:1"),
    ]
    assert len(fake_vllm.read_journal(tmp_path / "journal.jsonl", "start")) == 2


def test_a_cancelled_job_is_resubmitted_and_samples_only_the_rest(tmp_path, cluster):
    project, journal = vllm_project(tmp_path, latency_s=4), tmp_path / "journal.jsonl"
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

    assert submitted(cluster) == [
        ("prepare", "cpu", "COMPLETED", "N/A"),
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
    assert log.count("--- started") == 2
    (reused,) = map(int, re.findall(r"(\d+) rows reused", log))
    assert 2 * K <= reused < TASKS * K


@pytest.mark.parametrize("cluster", [{"min_job_age": 6}], indirect=True)
def test_a_long_job_is_watched_closely_where_slurm_soon_forgets_it(tmp_path, cluster):
    """Left alone, the plugin would ask `sacct` here, or else take 13 minutes over these 13 looks."""
    project, looks = vllm_project(tmp_path, latency_s=600), tmp_path / "looks"
    project.run("prepare", "results/models/fetched/coder.json")
    looks.touch()
    (tmp_path / "squeue").write_text(f'#!/bin/sh\necho >>{looks}\nexec {shutil.which("squeue")} "$@"\n')
    (tmp_path / "squeue").chmod(0o755)
    watched = cluster | {"PATH": f"{tmp_path}:{cluster['PATH']}"}
    command = project.snakemake_command(SAMPLES, "--profile", CHECKOUT / "profiles/slurm", "--retries", 0)
    with (tmp_path / "output").open("w") as output:
        run = subprocess.Popen(command, cwd=tmp_path, env=watched, stdout=output, stderr=output)
    try:
        wait_until(lambda: looks.stat().st_size >= 13 or run.poll() is not None)
        slurm.ask(cluster, "scancel", "--user=root")
        assert run.wait(timeout=300) != 0
    finally:
        run.kill()
    assert "SLURM status is: 'CANCELLED'" in (tmp_path / "output").read_text()


def test_a_misspelt_partition_is_found_before_any_job(tmp_path, cluster):
    project = vllm_project(tmp_path, latency_s=0)
    doctor = ("doctor", "--configfile", project.write_config(), "--profile", "profile")
    assert "gpu (2 GPUs a node)" in project.rollmill(*doctor, env=cluster).stdout
    profile = tmp_path / "profile/config.yaml"
    profile.write_text(profile.read_text().replace("slurm_partition: gpu", "slurm_partition: gpus"))
    for failed in (
        project.rollmill(*doctor, env=cluster, check=False),
        project.snakemake("--profile", "profile", env=cluster, check=False),
    ):
        assert failed.returncode and "`generate` is 'gpus', which this cluster lacks" in failed.stdout
    assert slurm.ask(cluster, "squeue", "--noheader", "--states=all") == []


def test_a_lost_session_never_leaves_two_jobs_on_one_shard_and_a_time_limit_is_named(tmp_path, cluster):
    project, log = vllm_project(tmp_path, latency_s=600, gpus=2), tmp_path / "output"
    project.run("prepare", "results/models/fetched/coder.json")
    arguments = (SAMPLES, "--profile", "profile", "--retries", 0, "--rerun-incomplete")

    def queue(fields="%i"):
        return slurm.ask(cluster, "squeue", "--noheader", f"--format={fields}")

    def after_submission(act):
        with log.open("w") as output:
            command = project.snakemake_command(*arguments, cores=32)
            run = subprocess.Popen(command, cwd=tmp_path, env=cluster, stdout=output, stderr=output)
        try:
            wait_until(lambda: "has been submitted" in log.read_text() and queue("%T") == ["RUNNING"])
            starts = len(fake_vllm.read_journal(tmp_path / "journal.jsonl", "start"))
            wait_until(lambda: len(fake_vllm.read_journal(tmp_path / "journal.jsonl", "start")) > starts)
            act(run)
            assert run.wait(timeout=300) != 0
        finally:
            run.kill()

    after_submission(lambda run: run.send_signal(signal.SIGKILL))
    (orphan,) = queue()
    assert queue("%D node, %C CPUs") == ["1 node, 5 CPUs"]
    again = project.execute(
        ["timeout", "90", *project.snakemake_command(*arguments)], env=cluster, check=False
    )
    assert f"`scancel {orphan}`" in again.stdout
    here = project.execute(["timeout", "90", *project.snakemake_command(SAMPLES)], env=cluster, check=False)
    assert f"`scancel {orphan}`" in here.stdout
    assert "Still at work: generate." in project.rollmill("status", "-r", "results").stdout
    assert queue() == [orphan]
    slurm.ask(cluster, "scancel", orphan)
    wait_until(lambda: not queue())

    after_submission(lambda run: run.send_signal(signal.SIGHUP))
    wait_until(lambda: not queue())

    after_submission(
        lambda _: slurm.ask(cluster, "scontrol", "update", f"JobId={queue()[0]}", "EndTime=now+1")
    )
    assert "(`generate`) ran out of time. Raise its `runtime`" in log.read_text()[-1500:]
    assert [start["devices"] for start in fake_vllm.read_journal(tmp_path / "journal.jsonl", "start")] == [
        "0,1"
    ] * 3
