"""Jobs that fail or are stopped, and the run after."""

import json
import os
import signal
import subprocess
import threading

import psutil
import pytest

from support.cast import by_seed, pipeline, spent
from support.chat_server import ChatServer
from support.project import Project
from support.scripted_server import ScriptedServer
from support.waiting import cached_rows, wait_until

SAMPLES = "results/round0/train/stages/planner/samples/0.parquet"


def planner_only(folder, server):
    project = Project(folder, train=5, **pipeline(server) | {"pairs": []})
    del project.settings["stages"][1:]
    project.settings["models"]["planner"]["concurrency"] = 1
    return project


@pytest.mark.parametrize(
    "how",
    [
        signal.SIGINT,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGHUP, signal.SIGKILL)),
    ],
    ids=str,
)
def test_stopped_at_sixty_percent_only_the_rest_is_generated(tmp_path, how):
    with ScriptedServer(by_seed, faults=[None, None, None, "stall"]) as server:
        project = planner_only(tmp_path, server)
        run = subprocess.Popen(project.snakemake_command(SAMPLES), cwd=tmp_path, start_new_session=True)
        try:
            wait_until(lambda: cached_rows(project) == 6 and len(server.requests) == 4)
            family = psutil.Process(run.pid).children(recursive=True)
        finally:
            os.killpg(run.pid, how)
            run.wait()
        wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))
        server.faults = ()
        spent(server)
        project.rollmill("run", SAMPLES, "--configfile", "experiment.yaml")
        assert spent(server) == {"planner": 4}
    assert project.table("round0/train/stages/planner/samples/*")["sample_id"].n_unique() == 10


class HeldServer(ChatServer):
    """Answers the first two requests, and the others once it is let go."""

    def __init__(self):
        super().__init__(lambda body, seed: "SELECT 1", latency_s=0.01)
        self.let_go = threading.Event()

    async def _work(self, latency_s):
        while len(self.served) >= 2 and not self.let_go.is_set():
            await super()._work(latency_s)


def paying(folder, server):
    stage = {"name": "planner", "model": "m", "prompt": "planner", "k": 2}
    return Project(folder, train=5, models={"m": server.model(concurrency=1)}, stages=[stage])


def test_the_job_of_a_killed_run_keeps_what_it_paid_for_and_the_next_run_waits_for_it(tmp_path):
    log = tmp_path / "results/logs/generate.round0.train.planner.0.log"
    with HeldServer() as server, (tmp_path / "again.log").open("w") as output:
        project = paying(tmp_path, server)
        with subprocess.Popen(project.snakemake_command(SAMPLES), cwd=tmp_path) as run:
            wait_until(lambda: len(server.requests) == 3)
            run.kill()
            wait_until(lambda: log.exists() and "Stopping" in log.read_text(), 30)
            status = project.rollmill("status", "-r", "results").stdout
        assert status.startswith("Killed") and "Still at work: generate.round0.train.planner.0" in status
        with subprocess.Popen(project.snakemake_command(SAMPLES), cwd=tmp_path, stderr=output) as again:
            try:
                wait_until(lambda: "Waiting for the last run's" in (tmp_path / "again.log").read_text(), 60)
                assert len(server.requests) == 3
            finally:
                server.let_go.set()
    assert again.returncode == 0 and "6 rows reused, 4 new" in log.read_text()
    (account,) = project.results.glob("spending/*.json")
    assert json.loads(account.read_bytes())["requests"] == len(server.requests) == 5


def test_ctrl_c_waits_for_no_paid_request(tmp_path):
    with HeldServer() as server:
        command = paying(tmp_path, server).snakemake_command(SAMPLES)
        run = subprocess.Popen(command, cwd=tmp_path, start_new_session=True)
        wait_until(lambda: len(server.requests) == 3)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait(timeout=120) and not psutil.wait_procs(family, timeout=120)[1]
    assert len(server.requests) == 3


def test_a_failed_job_shows_its_cause_last_and_its_log_survives_a_retry(tmp_path):
    with ScriptedServer(by_seed, models=["other"]) as server:
        project = planner_only(tmp_path, server)
        failed = project.snakemake(SAMPLES, "--retries", 1, check=False)
    assert failed.returncode == 1
    assert "rollmill: generate.round0.train.planner.0 failed:" in failed.stdout[-1500:]
    assert "Traceback" not in failed.stdout
    assert (project.results / "logs/generate.round0.train.planner.0.log").read_text().count(
        "--- started"
    ) == 2


def test_a_missing_vllm_stops_sampling_before_any_job_but_not_a_dry_run(tmp_path):
    model = {"engine": "vllm", "model": "some/model", "command": "no-such-vllm serve"}
    project = Project(
        tmp_path, models={"m": model}, stages=[{"name": "s", "model": "m", "prompt": "planner"}]
    )
    failed = project.snakemake(check=False)
    assert failed.returncode != 0 and "Traceback" not in failed.stdout
    assert "rollmill: models.m.command: there is no program 'no-such-vllm'" in failed.stdout
    assert not project.results.exists()
    assert "rule generate" in project.run("-n").stdout
    project.run("results/questions.parquet")
