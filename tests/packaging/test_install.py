"""A wheel built from the sdist, in a clean environment whose path has spaces and an accent."""

import subprocess
import sys
import tarfile

import pytest
import yaml

from support.cast import served
from support.project import CHECKOUT
from support.scripted_server import ScriptedServer


def run(*command, cwd=None, check=True):
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert not check or done.returncode == 0, done.stdout[-4000:]
    return done.stdout


@pytest.mark.slow
def test_the_base_install_runs_a_server_model_without_torch(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", CHECKOUT)
    (wheel,), (sdist,) = tmp_path.glob("dist/*.whl"), tmp_path.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "/.venv" in name or "/.snakemake" in name]
    folder = tmp_path / "essai à moi"
    run(sys.executable, "-m", "venv", folder / "env")
    python, rollmill = folder / "env/bin/python", folder / "env/bin/rollmill"
    run(python, "-m", "pip", "install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt", wheel)
    assert "ModuleNotFoundError" in run(python, "-c", "import torch", check=False)

    run(rollmill, "init", folder)
    assert "pip install 'rollmill[local]'" in run(rollmill, "run", cwd=folder, check=False)

    settings = yaml.safe_load((folder / "config.yaml").read_text())
    replies = ["SELECT title FROM books WHERE price > 12", "SELECT title FROM books"]
    with ScriptedServer(lambda model, prompt, seed: replies[seed % 2]) as server:
        (folder / "config.yaml").write_text(yaml.safe_dump(settings | {"models": {"small": served(server)}}))
        assert "report.html" in run(rollmill, "run", cwd=folder)
    assert (folder / "results/export/round0/pairs/planner-indep.jsonl").read_text()
    score = (
        "from rollmill import TaskRewarder, load_tasks\n"
        "task = load_tasks('results', 'train')[0]\n"
        "print(TaskRewarder([task])(completions=[task.gold_sql, ''], task_id=[task.task_id] * 2))"
    )
    assert run(python, "-c", score, cwd=folder).strip() == "[1.0, 0.0]"
