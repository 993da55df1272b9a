"""Where rollmill relies on a package's private parts, a loss is an error, or a note if the run can go on."""

import runpy
import tomllib
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet

from rollmill.core.errors import TESTED_RANGES, InfrastructureError
from rollmill.dag import patches
from rollmill.dag.slurm import JobMemory
from support.project import CHECKOUT


def refusal(package, name):
    return pytest.raises(InfrastructureError, match=f"no `{name}`.*'{package}{TESTED_RANGES[package]}'")


@pytest.mark.parametrize(("package", "tested"), TESTED_RANGES.items())
def test_the_range_is_pinned_and_is_what_the_tests_run_on(package, tested):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    assert package + tested in project["dependencies"] + extras
    assert version(package) in SpecifierSet(tested)


@pytest.mark.parametrize("lost", ["error_callback", "keepgoing"])
def test_a_changed_scheduler_is_left_alone_with_a_note(capsys, lost):
    parts = {name: object() for name in ("error_callback", "keepgoing") if name != lost}
    patches.retry_only_what_may_pass(None, scheduler := SimpleNamespace(**parts), [], set())
    assert vars(scheduler) == parts and "a faulty input is retried" in capsys.readouterr().err
    assert patches.slurm_executor(scheduler) is None and "in the queue" in capsys.readouterr().err


def test_a_changed_slurm_plugin_is_left_alone_with_a_note(capsys):
    patches.keep_up(executor := SimpleNamespace(), SimpleNamespace(), JobMemory(30, False))
    assert not vars(executor) and "MinJobAge" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trainer", "lost"),
    [
        ("SFTTrainer", "_prepare_dataset"),
        ("DPOTrainer", "_prepare_dataset"),
        ("GRPOTrainer", "_generate_single_turn"),
    ],
)
def test_an_override_that_trl_would_never_call_is_refused(monkeypatch, trainer, lost):
    monkeypatch.delattr(getattr(pytest.importorskip("trl"), trainer), lost)
    with refusal("trl", lost):
        runpy.run_path(str(CHECKOUT / f"src/rollmill/training/{'grpo' if 'GRPO' in trainer else 'fit'}.py"))


def test_torch_without_its_packed_products_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    from rollmill.engines.local.decoding import prepack_linear_layers

    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    with refusal("torch", "_reorder_linear_weight"):
        prepack_linear_layers(SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32))
