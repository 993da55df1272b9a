"""The real Snakefile with a managed server, counting its starts and what it sampled."""

import pytest

from support.fake_vllm import COMMAND, read_journal
from support.project import Project
from support.tiny_model import make_tiny_model


@pytest.mark.slow
def test_a_server_starts_only_for_missing_rows_or_new_weights(tmp_path):
    journal, weights = tmp_path / "journal", make_tiny_model(tmp_path / "weights")
    model = {"engine": "vllm", "model": weights, "command": COMMAND, "args": ["--fake-journal", journal]}
    stage = {"name": "planner", "model": "m", "prompt": "planner", "k": 2}
    project = Project(tmp_path / "project", models={"m": model}, stages=[stage])

    def run(*flags):
        machine = {"CUDA_VISIBLE_DEVICES": "3", "ROLLMILL_LEASE_DIR": str(tmp_path / "leases")}
        project.run("rollouts", *flags, env=machine)
        return len(read_journal(journal, "start")), len(read_journal(journal, "choice"))

    assert run() == (1, 4)
    assert run("--forcerun", "generate") == (1, 4)
    make_tiny_model(weights, seed=1)
    assert run() == (2, 8)
