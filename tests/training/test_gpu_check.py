"""`make gpu-check` on the CPU: it passes on a bare machine, and it fails when something is wrong."""

import os
import shlex
import subprocess
import sys

import pytest

from support import fake_vllm
from support.project import CHECKOUT

WORKFLOW_PACKAGES = ("snakemake", "duckdb", "polars")


def gpu_check(tmp_path, *command, without=()):
    """Returns the exit status, and each step's verdict and finding."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({without}))")
    env = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "ROLLMILL_LEASE_DIR": str(tmp_path)}
    done = subprocess.run(command, cwd=CHECKOUT, env=os.environ | env, capture_output=True, text=True)
    lines = [line.split(maxsplit=2) for line in done.stdout.splitlines()[:-1]]
    return done.returncode, {name: (verdict, found) for verdict, name, found in lines}


def make(tmp_path, *variables):
    return "make", "--silent", "gpu-check", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}", *variables


@pytest.mark.slow
def test_every_step_passes_without_the_workflows_packages_but_a_vllm_that_invents_its_replies(tmp_path):
    vllm = shlex.join(fake_vllm.COMMAND)
    status, steps = gpu_check(tmp_path, *make(tmp_path, f"VLLM={vllm}"), without=WORKFLOW_PACKAGES)
    verdict, found = steps.pop("vllm")
    assert status and verdict == "FAIL" and "the model wrote" in found
    assert steps.pop("vllm-adapters")[0] == "FAIL"
    assert [verdict for verdict, _ in steps.values()] == ["ok"] * 13, steps
    assert "there is no GPU" in steps["device"][1]


@pytest.mark.slow
def test_chosen_steps_run_alone_and_succeed(tmp_path):
    command = sys.executable, "-m", "rollmill.gpu_check", "engine-float32"
    status, steps = gpu_check(tmp_path, *command, without=("trl", "peft", "datasets"))
    assert (status, list(steps)) == (0, ["device", "engine-float32"])


def test_a_missing_package_is_named_and_nothing_is_installed(tmp_path):
    status, steps = gpu_check(tmp_path, *make(tmp_path), without=("torch", "trl", "pydantic", "msgspec"))
    assert status and not (tmp_path / "venv").exists()
    assert steps["orpo-lora"][0] == "FAIL"
    assert "it needs torch, pydantic, msgspec, trl" in steps["orpo-lora"][1]


@pytest.mark.slow
def test_each_kind_of_check_catches_its_fault(tmp_path, monkeypatch):
    from rollmill.engines.local.runners import _Memory
    from rollmill.gpu_check import sampling, training
    from rollmill.gpu_check.sampling import CheckError
    from rollmill.training import fit

    monkeypatch.setenv("ROLLMILL_LEASE_DIR", str(tmp_path))
    monkeypatch.setattr(fit, "prepare_for_engines", lambda *_: None)
    with pytest.raises(CheckError, match="ended by `length`"):
        training.check_trained_model(tmp_path / "stop", "cpu")

    monkeypatch.setitem(training.LEARNING_RATES, "lora", 1e-12)
    with pytest.raises(CheckError, match="did not learn"):
        training.check_method(tmp_path / "rate", "cpu", "orpo", "lora")

    load_model = fit.load_model
    monkeypatch.setattr(fit, "load_model", lambda folder, _: load_model(folder, "bfloat16"))
    with pytest.raises(CheckError, match=r"weights are .*bfloat16"):
        training.check_method(tmp_path / "half", "cpu", "sft", "full")

    monkeypatch.setattr(_Memory, "visible", lambda *_: None)
    with pytest.raises(CheckError, match="log-probabilities differ"):
        sampling.check_transformers(tmp_path / "mask", "cpu", "bfloat16")
