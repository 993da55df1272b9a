"""The life of a managed server, with a stand-in program and imaginary GPUs."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import venv
from contextlib import AsyncExitStack, suppress

import psutil
import pytest

from rollmill.cli.doctor import checks
from rollmill.core.config import load_config
from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError
from rollmill.core.generation import ModelFiles, Request, Sampling
from rollmill.engines.gpus import lease_gpus, visible_gpus
from rollmill.engines.pool import open_engine
from rollmill.engines.vllm.managed import slots
from support.fake_vllm import COMMAND, read_journal
from support.project import Project
from support.tiny_model import make_tokenizer
from support.waiting import wait_until

REQUEST = Request("hello", Sampling(temperature=1, max_tokens=9), 4, 2)
JOB = """
import asyncio, pathlib, sys
from rollmill.core.config.models import Model
from rollmill.core.generation import ModelFiles
from rollmill.engines.pool import open_engine

async def main(model):
    files = ModelFiles(folder=model.model, fingerprint="")
    async with open_engine(model, files, log=pathlib.Path(sys.argv[2]), threads=1):
        await asyncio.sleep(600)

asyncio.run(main(Model.model_validate_json(sys.argv[1])))
"""


class Workstation:
    def __init__(self, folder):
        self.folder, self.log = make_tokenizer(folder), folder / "logs" / "vllm.log"

    def model(self, *args, **settings):
        args = ["--fake-journal", str(self.folder / "journal"), *args]
        return Model(engine="vllm", model=str(self.folder), args=args, **{"command": COMMAND} | settings)

    def open(self, model, adapter=None):
        files = ModelFiles(folder=model.model, adapter=adapter, fingerprint="")
        return open_engine(model, files, log=self.log, threads=1)

    async def sample(self, model, adapter=None):
        async with self.open(model, adapter) as engine:
            return [completion.text for completion in await engine.complete(REQUEST)]

    def events(self, kind):
        return read_journal(self.folder / "journal", kind)

    def survivors(self):
        alive = []
        for pid in (pid for start in self.events("start") for pid in start["pids"]):
            with suppress(psutil.NoSuchProcess):
                alive += [pid] if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE else []
        return alive


@pytest.fixture
def station(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    monkeypatch.setenv("ROLLMILL_LEASE_DIR", str(tmp_path / "leases"))
    return Workstation(tmp_path / "mon modèle")


def value_of(flag, argv):
    return argv[argv.index(flag) + 1]


def test_it_serves_the_adapter_as_configured_and_leaves_nothing_running(station):
    (station.folder / "adapter_config.json").write_text('{"r": 8, "rank_pattern": {"q_proj": 24}}')
    model = station.model("--enforce-eager", gpus=2, gpu_memory_share=0.5, context_length=99, dtype="float16")
    assert asyncio.run(station.sample(model, str(station.folder))) == ["SELECT 4", "SELECT 5"]
    [start] = station.events("start")
    argv = start["argv"]
    expected = {"--host": "127.0.0.1", "--tensor-parallel-size": "2", "--gpu-memory-utilization": "0.5"}
    expected |= {"--max-model-len": "99", "--dtype": "float16", "--max-lora-rank": "32"}
    assert {flag: value_of(flag, argv) for flag in expected} == expected
    assert (start["devices"], argv[1]) == ("2,5", str(station.folder)) and "--enforce-eager" in argv
    assert station.events("choice")[0]["model"] == json.loads(value_of("--lora-modules", argv))["name"]
    assert not station.survivors()


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_relative_command_finds_its_own_tools_from_any_folder(station, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ninja = write_script(tmp_path / "vllm-env/bin/ninja", "")
    write_script(ninja.with_name("vllm"), f'cd / && exec {shlex.join(COMMAND[:2])} "$@"')
    asyncio.run(station.sample(station.model(command="vllm-env/bin/vllm serve")))
    assert station.events("start")[0]["ninja"] == str(ninja)


@pytest.mark.parametrize(
    ("card", "args", "expected"),
    [
        ("NVIDIA H100 80GB HBM3, 81559", [], 1024),
        ("NVIDIA A100-SXM4-80GB, 81920", [], 256),
        ("NVIDIA L40S, 46068", [], 256),
        ("NVIDIA H100 80GB HBM3, 81559", ["--max-num-seqs=64"], 64),
    ],
)
def test_slots_follow_the_card_and_the_arguments(station, tmp_path, monkeypatch, card, args, expected):
    monkeypatch.setenv("PATH", str(write_script(tmp_path / "bin/nvidia-smi", f"echo '{card}'").parent))
    assert slots(station.model(*args)) == expected


def test_concurrency_follows_the_slots_of_every_copy(station):
    async def main():
        async with station.open(
            station.model("--max-num-seqs", "10", gpus=2, tensor_parallel_size=1)
        ) as engine:
            return engine.concurrency

    assert asyncio.run(main()) == 30


def test_doctor_names_what_vllm_would_lack(tmp_path, monkeypatch):
    folder, home = tmp_path / "vllm-env", tmp_path / "python"
    venv.create(folder, symlinks=True)
    program = write_script(folder / "bin/vllm", "")
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "cuda.dist-info").mkdir()
    (packages / "cuda.dist-info/METADATA").write_text("Name: nvidia-cuda-runtime\nVersion: 13.0.96\n")
    (packages / "headers.pth").write_text(
        f"import sysconfig; sysconfig.get_path = lambda name: {str(home)!r}\n"
    )
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PATH", str(write_script(home / "nvidia-smi", "echo 570.86.15").parent))
    model = {"engine": "vllm", "model": "lab/coder", "command": [str(program), "serve"]}
    project = Project(
        tmp_path / "project", models={"m": model}, stages=[{"name": "a", "model": "m", "prompt": "planner"}]
    )
    [check] = (
        c for c in checks(load_config(project.write_config()), on_cluster=False) if c.name == "models.m"
    )
    with pytest.raises(InfrastructureError, match=r"`gcc`.*python/Python\.h.*570\.86\.15.*CUDA 13 needs 580"):
        check.run()
    write_script(home / "gcc", "")
    write_script(home / "nvidia-smi", "echo 580.65.06")
    (home / "Python.h").touch()
    assert "is there to run" in check.run()


def test_spare_gpus_hold_more_copies(station):
    async def ask_about_two_documents():
        async with station.open(
            station.model("--fake-latency", "0.2", gpus=2, tensor_parallel_size=1)
        ) as engine:
            for documents in ("ab", "ba"):
                prompts = (f"{name * 300} {documents}?" for name in documents)
                await asyncio.gather(
                    *(engine.complete(Request(each, REQUEST.sampling, 0)) for each in prompts)
                )

    asyncio.run(ask_about_two_documents())
    assert {(each["prompt"][0], each["rank"]) for each in station.events("choice")} == {
        ("a", "0"),
        ("b", "1"),
    }
    argv = station.events("start")[0]["argv"]
    assert (value_of("--tensor-parallel-size", argv), value_of("--data-parallel-size", argv)) == ("1", "2")
    assert "--enable-prompt-tokens-details" in argv


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("start", r"(?s)exited with status 3.*CUDA out of memory.*Engine core failed"),
        ("request", r"(?s)exited with status 3.*CUDA out of memory.*Engine core failed"),
        ("other_model", "another model answers"),
    ],
)
def test_a_failure_shows_this_attempts_log(station, fault, message):
    station.log.parent.mkdir()
    station.log.write_text("ValueError: an earlier attempt\n")
    with pytest.raises(InfrastructureError, match=message) as caught:
        asyncio.run(station.sample(station.model("--fake-fault", fault)))
    assert "do without" not in str(caught.value) and "quoted source" not in str(caught.value)
    assert "earlier attempt" in station.log.read_text()
    assert "earlier attempt" not in str(caught.value)
    assert not station.survivors()


def test_a_slow_start_times_out(station):
    with pytest.raises(InfrastructureError, match="startup_timeout_s"):
        asyncio.run(station.sample(station.model("--fake-startup", "600", startup_timeout_s=1)))
    assert not station.survivors()


@pytest.mark.parametrize(
    ("args", "event"),
    [
        (["--fake-startup", "600"], "start"),
        (["--fake-latency", "600"], "choice"),
        pytest.param(["--fake-latency", "600", "--fake-fault", "deaf"], "choice", marks=pytest.mark.slow),
    ],
)
def test_cancelling_stops_the_whole_group(station, args, event):
    async def main():
        job = asyncio.create_task(station.sample(station.model(*args)))
        await asyncio.to_thread(wait_until, lambda: station.events(event))
        assert len(station.survivors()) == 2
        job.cancel()
        with pytest.raises(asyncio.CancelledError):
            await job

    asyncio.run(main())
    assert not station.survivors()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_frees_its_gpus(station, ending):
    async def lease_both():
        async with asyncio.timeout(60), lease_gpus(2, 0.9):
            return station.survivors()

    command = [sys.executable, "-c", JOB, station.model(gpus=2).model_dump_json(), station.log]
    with subprocess.Popen(command, start_new_session=True) as job:
        try:
            wait_until(lambda: station.events("ready"))
        finally:
            os.killpg(job.pid, ending)
    assert asyncio.run(lease_both()) == []


def test_the_job_cleans_up_after_a_killed_supervisor(station):
    async def main():
        async with station.open(station.model()):
            os.kill(station.events("start")[0]["parent"], signal.SIGKILL)

    asyncio.run(main())
    wait_until(lambda: not station.survivors())


def test_engines_that_share_a_gpu_start_in_turn(station, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    model = station.model("--fake-startup", "0.3", gpu_memory_share=0.45)

    async def main():
        async with asyncio.timeout(60), AsyncExitStack() as stack:
            await asyncio.gather(*(stack.enter_async_context(station.open(model)) for _ in range(2)))
            assert len(station.survivors()) == 4

    asyncio.run(main())
    assert [start["devices"] for start in station.events("start")] == ["5", "5"]
    assert station.events("ready")[0]["time"] < station.events("start")[1]["time"]


def test_leases_are_distinct_and_a_third_job_waits(station):
    async def third():
        async with lease_gpus(1, 0.2) as lease:
            return lease.devices

    async def main():
        async with lease_gpus(1, 0.9) as first:
            async with lease_gpus(1, 0.9) as second:
                assert first.devices + second.devices == ["2", "5"]
                waiting = asyncio.create_task(third())
                assert not (await asyncio.wait([waiting], timeout=0.3))[0]
            assert await waiting == ["5"]
        with pytest.raises(InfrastructureError, match="needs 3 GPU"):
            await lease_gpus(3, 0.1).__aenter__()

    asyncio.run(main())


def test_two_slurm_jobs_may_both_call_their_gpu_0(station, monkeypatch):
    async def main():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        async with asyncio.timeout(10), AsyncExitStack() as stack:
            for job in ("41", "42"):
                monkeypatch.setenv("SLURM_JOB_ID", job)
                assert (await stack.enter_async_context(lease_gpus(1, 0.9))).devices == ["0"]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("", []), ("NoDevFiles", []), ("1, 0,-1,2", ["1", "0"]), ("GPU-8f,MIG-a/1", ["GPU-8f", "MIG-a/1"])],
)
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, listed, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == expected
