"""Where rollmill relies on a package's private parts, the range is pinned and a loss is an error."""

import runpy
import tomllib
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet

from rollmill.core.errors import TESTED_RANGES, InfrastructureError
from rollmill.dag.slurm import plugin_executor
from support.project import CHECKOUT


def refusal(package, name):
    return pytest.raises(InfrastructureError, match=f"no `{name}`.*'{package}{TESTED_RANGES[package]}'")


@pytest.mark.parametrize(("package", "tested"), TESTED_RANGES.items())
def test_the_range_is_pinned_and_is_what_the_tests_run_on(package, tested):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    assert package + tested in project["dependencies"] + extras
    assert version(package) in SpecifierSet(tested)


def on_slurm(**scheduler):
    plugin = SimpleNamespace(name="slurm")
    return SimpleNamespace(
        non_local_exec=True, executor_plugin=plugin, scheduler=SimpleNamespace(**scheduler)
    )


def test_a_scheduler_without_its_executor_is_refused():
    with refusal("snakemake", "_executor"):
        plugin_executor(on_slurm())


@pytest.mark.parametrize("lost", ["run_uuid", "sleep", "next_seconds_between_status_checks"])
def test_a_changed_slurm_plugin_is_refused(lost):
    executor = SimpleNamespace(run_uuid="run", sleep=None, next_seconds_between_status_checks=10)
    assert plugin_executor(on_slurm(_executor=executor)) is executor
    delattr(executor, lost)
    with refusal("snakemake-executor-plugin-slurm", lost):
        plugin_executor(on_slurm(_executor=executor))


@pytest.mark.parametrize(
    ("trainer", "lost"),
    [
        ("SFTTrainer", "_prepare_dataset"),
        ("DPOTrainer", "_prepare_dataset"),
        ("GRPOTrainer", "_tokenize_prompts"),
        ("GRPOTrainer", "_generate_single_turn"),
    ],
)
def test_an_override_that_trl_would_never_call_is_refused(monkeypatch, trainer, lost):
    monkeypatch.delattr(getattr(pytest.importorskip("trl"), trainer), lost)
    with refusal("trl", lost):
        runpy.run_path(str(CHECKOUT / "src/rollmill/training/fit.py"))


def test_torch_without_its_packed_products_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    from rollmill.engines.local.decoding import prepack_linear_layers

    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    with refusal("torch", "_reorder_linear_weight"):
        prepack_linear_layers(SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32))
