"""Roles that differ only by an adapter: one copy of the weights, and each role's own samples."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from rollmill.core.config import parse_config
from rollmill.core.config.models import Model
from rollmill.core.config.training import Recipe
from rollmill.core.errors import ConfigError
from rollmill.core.generation import Request, Sampling
from rollmill.dag.files import Dag
from rollmill.engines.availability import check_model
from rollmill.engines.fetching import fetch_model, write_model_files
from rollmill.engines.pool import EnginePool
from rollmill.engines.vllm.managed import serve_command
from rollmill.training.job import training_gpus
from support.fake_vllm import COMMAND, read_journal
from support.project import Project
from support.tiny_model import CHATML, make_tiny_model

ROLES = ("planner", "validator", "fixer")
SCHEMA = "CREATE TABLE orders (id INTEGER, name TEXT); " * 8
REQUESTS = [
    Request(SCHEMA + end, Sampling(temperature=0.8, max_tokens=8), 3, 2) for end in ("Which?", "How?")
]


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("ROLLMILL_LEASE_DIR", str(tmp_path / "leases"))
    return str(make_tiny_model(tmp_path / "base"))


def sample_together(roles, folder, beside=None):
    """`roles` are models with their files, for which the plan made room once."""

    async def ask(shared):
        engine = await shared.open()
        return [each for group in await asyncio.gather(*map(engine.complete, REQUESTS)) for each in group]

    async def main():
        async with EnginePool(1, beside=beside) as pool:
            engines = [pool.engine(*role, folder / "log", "round0", "one place") for role in roles]
            return await asyncio.gather(*map(ask, engines))

    return asyncio.run(main())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.2)])
def test_each_role_in_process_equals_its_adapter_alone(base, tmp_path, monkeypatch, dtype, tolerance):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from rollmill.engines.local import engine

    kinds = {
        "wide": {"target_modules": "all-linear", "r": 4, "lora_dropout": 0.5},
        "patterned": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 30}, "use_rslora": True},
        "dora": {"use_dora": True},
        "with-embeddings": {"target_modules": ["q_proj", "lm_head"]},
    }
    models = [Model(model=base, dtype=dtype, gpus=0)]
    torch.manual_seed(0)
    for name, settings in kinds.items():
        lora = LoraConfig(init_lora_weights=False, **settings)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
        adapted.save_pretrained(tmp_path / name, save_embedding_layers=name == "with-embeddings")
        models.append(models[0].model_copy(update={"adapter": str(tmp_path / name)}))
    roles = [(model, fetch_model(model, tmp_path)) for model in models]
    loads, load = [], engine.load
    monkeypatch.setattr(engine, "load", lambda held, device: loads.append(len(held)) or load(held, device))

    together = sample_together(roles, tmp_path)

    assert sorted(loads) == [1, 1, 3]
    assert len({tuple(samples[0].token_ids) for samples in together}) == len(roles)
    for role, samples in zip(roles, together, strict=True):
        [alone] = sample_together([role], tmp_path)
        for ours, expected in zip(samples, alone, strict=True):
            assert ours.token_ids == expected.token_ids
            assert ours.logprobs == pytest.approx(expected.logprobs, abs=tolerance)


def write_adapter(folder, tensor="q_proj.lora_A.weight", **settings):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8} | settings))
    save_file({tensor: np.zeros((1, 1))}, folder / "adapter_model.safetensors")
    return str(folder)


def served(base, journal):
    return {"engine": "vllm", "model": base, "command": COMMAND, "args": ["--fake-journal", str(journal)]}


def value_of(flag, start):
    return start["argv"][start["argv"].index(flag) + 1]


def test_one_vllm_serves_a_pipeline_and_its_samples_outlast_a_change_of_neighbours(base, tmp_path):
    journal, template = tmp_path / "journal", tmp_path / "brief.jinja"
    template.write_text("Be brief.\n" + CHATML)
    own = {
        "planner": {"adapter": write_adapter(tmp_path / "plans, v=2", r=24)},
        "validator": {"chat_template": template, "logprobs": False},
        "fixer": {"adapter": write_adapter(tmp_path / "fixes")},
    }
    stages = [{"name": name, "model": name, "prompt": f"{name}.jinja", "k": 1} for name in ROLES]
    models = {name: served(base, journal) | own[name] for name in ROLES}
    project = Project(tmp_path / "project", models=models, stages=stages)
    for name in ROLES:
        (project.folder / f"{name}.jinja").write_text(f"As {name}: {{{{ question }}}}")
    project.grow()

    [start] = read_journal(journal, "start")
    assert start["devices"] == "3"
    flags = ("--max-loras", "--max-lora-rank", "--gpu-memory-utilization")
    assert [value_of(flag, start) for flag in flags] == ["2", "32", "0.9"]
    for name in ROLES:
        asked = [each for each in read_journal(journal, "choice") if f"As {name}" in each["prompt"]]
        assert {each["adapter"] for each in asked} == {own[name].get("adapter")}

    before = len(read_journal(journal, "choice"))
    models["fixer"]["adapter"] = write_adapter(tmp_path / "better fixes", r=4)
    project.grow()
    assert {each["adapter"] for each in read_journal(journal, "choice")[before:]} == {
        models["fixer"]["adapter"]
    }


def test_trained_roles_bring_their_stop_ids_and_whole_ones_divide_the_share(base, tmp_path):
    model = Model(**served(base, tmp_path / "journal"))
    untrained = fetch_model(model, tmp_path)
    adapted, whole = (make_tiny_model(tmp_path / name) for name in ("adapted", "whole"))
    (adapted / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    lora = write_adapter(tmp_path / "lora")
    trained = [
        replace(untrained, folder=str(adapted), fingerprint="a", factored=(base, lora)),
        replace(untrained, folder=str(whole), fingerprint="b"),
    ]
    sample_together([(model, files) for files in (untrained, *trained)], tmp_path)

    starts = read_journal(tmp_path / "journal", "start")
    placed = {
        (each["argv"][1], each["devices"], value_of("--gpu-memory-utilization", each)) for each in starts
    }
    assert placed == {(base, "3", "0.45"), (str(whole), "3", "0.45")}
    stops = {each["adapter"]: each["stop_ids"] for each in read_journal(tmp_path / "journal", "choice")}
    assert stops == {None: None, lora: [0, 2]}


def test_beside_a_trainer_vllms_take_part_of_its_gpu_and_wait_for_no_lease(base, tmp_path):
    model = Model(**served(base, tmp_path / "journal"))
    first = fetch_model(model, tmp_path)
    other = replace(first, folder=str(make_tiny_model(tmp_path / "other")), fingerprint="b")
    with training_gpus(Recipe(method="grpo"), model) as lease:
        sample_together([(model, first), (model, other)], tmp_path, lease)
    starts = read_journal(tmp_path / "journal", "start")
    assert [(each["devices"], value_of("--gpu-memory-utilization", each)) for each in starts] == [
        ("3", "0.2")
    ] * 2


def test_on_a_cpu_a_slot_stays_empty_for_the_role_without_an_adapter(base, tmp_path):
    names = {None: "base", write_adapter(tmp_path / "lora"): "adapted"}
    argv = serve_command(Model(**served(base, "unused"), gpus=0), base, names, 1)
    assert value_of("--max-loras", {"argv": argv}) == "2"


def test_limits_in_args_give_way_only_to_adapters_that_need_more(base, tmp_path):
    model = Model(**served(base, "unused") | {"args": "--max-lora-rank=16 --max-loras 4"})
    argv = serve_command(model, base, {None: "base", write_adapter(tmp_path / "lora", r=24): "adapted"}, 1)
    assert argv[-5:] == ["--max-lora-rank=16", "--max-loras", "4", "--max-lora-rank", "32"]


LORA = {"method": "sft"}


def pipeline(model, fixer=None, **settings):
    stages = [{"name": name, "model": name, "prompt": name} for name in ROLES]
    models = {"planner": model, "validator": model, "fixer": model | (fixer or {})}
    data = [{"split": "train", "path": "x"}, {"split": "dev", "path": "y"}]
    return parse_config({"data": data, "models": models, "stages": stages, **settings})


@pytest.mark.parametrize(
    ("settings", "copies"),
    [
        ({"fixer": {"adapter": "a/b", "chat_format": "qwen", "gpus": 1, "retries": 1}}, 1),
        ({"fixer": {"dtype": "float16"}}, 2),
        ({"fixer": {"context_length": 99}}, 2),
        ({"rounds": 3, "warm_start": {"planner": LORA}, "train": {"planner": LORA, "fixer": LORA}}, 1),
        ({"rounds": 2, "warm_start": {"planner": LORA | {"weights": "full"}}, "train": {"planner": LORA}}, 2),
        ({"rounds": 2, "train": {"planner": LORA, "fixer": LORA | {"command": "train {output}"}}}, 2),
        ({"rounds": 3, "train": {"planner": LORA | {"lora_rank": 256}}}, 1),
        ({"rounds": 4, "train": {"planner": LORA | {"lora_rank": 256}}}, 2),
    ],
)
def test_the_plan_counts_copies_of_weights(settings, copies):
    model = {"engine": "vllm", "model": "org/coder"}
    assert Dag(pipeline(model, **settings)).is_fused == (copies == 1)
    dag = Dag(pipeline(model, fuse=True, **settings))
    assert max(map(dag.generate_gpus, dag.generate_jobs)) == copies


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora: true"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, 'bias: "all"'),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"rank_pattern": {"q_proj": 600}}, "a rank above 512"),
        ({"tensor": "model.embed_tokens.weight"}, "whole tensor model.embed_tokens.weight"),
    ],
)
def test_an_adapter_that_vllm_cannot_serve_is_refused_before_any_gpu(base, tmp_path, settings, cause):
    adapter = {"adapter": write_adapter(tmp_path / "lora", **settings)}
    config = pipeline(served(base, "unused"), adapter, output=str(tmp_path / "results"))
    with pytest.raises(ConfigError, match=rf"models\.fixer\.adapter: vLLM cannot serve .*{cause}"):
        check_model("models.fixer", config.models["fixer"], on_cluster=True)
    with pytest.raises(ConfigError, match=cause):  # where one from the hub is first seen
        write_model_files(config, "fixer")


TRAINED = {"rounds": 2, "train": dict.fromkeys(ROLES, LORA)}


@pytest.mark.parametrize(
    ("engine", "checkpoint", "adapter", "training", "shares"),
    [
        ("vllm", {}, {}, TRAINED, True),
        ("vllm", {"model_type": "qwen3_moe"}, {}, {}, True),
        ("vllm", {"model_type": "qwen3_moe"}, {}, TRAINED, False),
        ("transformers", {"model_type": "gpt2"}, {}, TRAINED, False),
        ("vllm", {"quantization_config": {"quant_method": "fp8"}}, {}, TRAINED, False),
        ("vllm", {}, {"r": 512}, TRAINED, False),
        ("vllm", {}, {"tensor": "embed_tokens.lora_embedding_A"}, TRAINED, False),
        ("transformers", {}, {}, {}, True),
        ("transformers", {}, {"use_dora": True}, {}, False),
        ("transformers", {}, {"tensor": "mlp.experts.0.up_proj.lora_A.weight"}, {}, False),
        ("transformers", {}, {"tensor": "mlp.gate.lora_A.weight"}, {}, False),
        ("transformers", {}, {"tensor": "mlp.gate_proj.lora_A.weight"}, {}, True),
    ],
)
def test_roles_that_cannot_share_take_turns_at_one_gpu(
    base, tmp_path, engine, checkpoint, adapter, training, shares
):
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "qwen2"} | checkpoint))
    fixer = {"adapter": write_adapter(tmp_path / "lora", **adapter)}
    dag = Dag(pipeline({"engine": engine, "model": base, "gpus": 1}, fixer, **training))
    assert dag.is_fused == shares
    assert set(map(dag.generate_gpus, dag.generate_jobs)) == {1}
