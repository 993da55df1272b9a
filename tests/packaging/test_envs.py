"""The conda environments in envs/."""

import os
import subprocess

import pytest
import yaml

from support.project import CHECKOUT

PROOFS = {
    "rollmill": "bwrap --version && git --version && dot -V",
    "train": "python -c 'import peft, trl'",
    "vllm": "python -c 'import vllm' && command -v vllm",
}


def test_the_trainers_are_the_tested_versions():
    *_, by_pip = yaml.safe_load((CHECKOUT / "envs/train.yaml").read_text())["dependencies"]
    pinned = set((CHECKOUT / "constraints.txt").read_text().splitlines())
    assert by_pip["pip"] and set(by_pip["pip"]) <= pinned


@pytest.mark.slow
@pytest.mark.opt_in
@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("envs/*.yaml")), ids=lambda file: file.stem)
def test_an_environment_resolves(file, tmp_path):
    if not (conda := os.environ.get("ROLLMILL_CONDA")):
        pytest.skip("ROLLMILL_CONDA is not set to conda, mamba or micromamba")
    prefix = tmp_path / "env"
    subprocess.run([conda, "env", "create", "--yes", "--file", file, "--prefix", prefix], check=True)
    subprocess.run(["/bin/sh", "-c", PROOFS[file.stem]], env={"PATH": str(prefix / "bin")}, check=True)
