"""The conda environments in envs/."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from rollmill.engines.availability import INSTALL_VLLM, VLLM_PROGRAM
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


def test_sqlite_is_loaded_before_pyarrow():
    """In the other order, conda's SQLite gets the system's C++ library, which is too old for it."""
    check = (
        "import sys, rollmill.store.tables; print(*(m for m in sys.modules if m in ('_sqlite3', 'pyarrow')))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == [
        "_sqlite3",
        "pyarrow",
    ]


def test_there_is_one_way_to_get_vllm():
    *_, by_pip = yaml.safe_load((CHECKOUT / "envs/vllm.yaml").read_text())["dependencies"]
    install = re.search(r"`(python3 .*?)`", INSTALL_VLLM)[1]
    assert install.endswith(f"'{by_pip['pip'][0]}'")
    for page in ("engines", "running"):
        assert install in (CHECKOUT / f"docs/{page}.md").read_text()
    configs = [yaml.safe_load(file.read_text()) for file in CHECKOUT.glob("examples/*.yaml")]
    models = [model for config in configs for model in config["models"].values()]
    assert {model.get("command") for model in models if model.get("engine") == "vllm"} == {
        f"{VLLM_PROGRAM} serve"
    }


@pytest.mark.slow
@pytest.mark.opt_in
@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("envs/*.yaml")), ids=lambda file: file.stem)
def test_an_environment_resolves(file, tmp_path):
    if not (conda := os.environ.get("ROLLMILL_CONDA")):
        pytest.skip("ROLLMILL_CONDA is not set to conda, mamba or micromamba")
    prefix = tmp_path / "env"
    subprocess.run([conda, "env", "create", "--yes", "--file", file, "--prefix", prefix], check=True)
    subprocess.run(["/bin/sh", "-c", PROOFS[file.stem]], env={"PATH": str(prefix / "bin")}, check=True)
