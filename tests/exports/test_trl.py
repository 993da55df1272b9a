"""TRL's own trainers take a step on the exported files, unchanged, and see the tokens that were sampled."""

import json
import math

import pytest

from rollmill import TaskRewarder, load_tasks
from rollmill.exports.check import TRAINERS, check_export, sequences_of
from support.chats import TEMPLATES, renderer_of
from support.exported import exported, item_in, right
from support.tiny_model import CHATML, EOS, make_tiny_model

pytestmark = pytest.mark.slow

FILES = {"sft": "sft/{}planner", "kto": "kto/{}planner", "dpo": "pairs/{}plans", "orpo": "pairs/{}plans"}


@pytest.fixture(scope="module", params=["", "rendered/"], ids=["messages", "strings"])
def run(request, tmp_path_factory):
    """The model's own template writes BOS, as Llama's does. For strings it is overridden by another."""
    folder = tmp_path_factory.mktemp("trl")
    model = make_tiny_model(folder / "model")
    (model / "chat_template.jinja").write_text("{{ bos_token }}" + CHATML)
    (folder / "other.jinja").write_text("{{ bos_token }}" + (TEMPLATES / "qwen2_5.jinja").read_text())
    override = {"chat_template": folder / "other.jinja"} if request.param else {}
    exports = {"sft": ["planner"], "kto": ["planner"], "mixed_only": True}
    project, _, sent = exported(folder, model, model=override, exports=exports)
    renderer = renderer_of(model, **override)
    return project, model, renderer, renderer.encode_batch(sent), request.param


def trainer_for(method, model, path, output, extra=None, **settings):
    import trl
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl.experimental import orpo

    module, name = (orpo if method == "orpo" else trl), method.upper()
    arguments = getattr(module, f"{name}Config")(
        output_dir=str(output),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    return getattr(module, f"{name}Trainer")(
        model=str(model),
        args=arguments,
        train_dataset=load_dataset("json", data_files=str(path), split="train", cache_dir=str(output)),
        processing_class=AutoTokenizer.from_pretrained(model),
        **extra or {},
    )


def built(method, row):
    """The prompt's ids and each whole sequence, from a row that the trainer has prepared."""
    if method == "sft":
        return row["input_ids"][: row["labels"].count(-100)], [row["input_ids"]]
    if method == "orpo":
        return row["prompt_input_ids"], [row["chosen_input_ids"], row["rejected_input_ids"]]
    return row["prompt_ids"], [row["prompt_ids"] + row[f"{key}_ids"] for key in TRAINERS[method].replies]


@pytest.mark.parametrize("method", FILES)
def test_a_step_on_the_sampled_tokens(run, method, tmp_path):
    project, model, renderer, sampled, form = run
    name = f"export/round0/{FILES[method].format(form)}.jsonl"
    trainer = trainer_for(method, model, project.results / name, tmp_path)
    seen = [built(method, row) for row in trainer.train_dataset]
    assert seen and all(prompt in sampled for prompt, _ in seen)
    predicted = [sequences_of(row, TRAINERS[method], renderer) for row in project.lines(name)]
    assert sorted(seen) == sorted((each.prompt, each.wholes) for each in predicted)
    result = trainer.train()
    assert result.global_step == 1 and 0 < result.training_loss < math.inf


@pytest.mark.parametrize("method", FILES)
def test_the_check_counts_the_rows_that_the_trainer_drops(run, method, tmp_path):
    project, model, renderer, sampled, form = run
    rows = project.lines(f"export/round0/{FILES[method].format(form)}.jsonl")
    longer = (
        "~" * 40 + rows[0]["prompt"] if form else [{"role": "system", "content": "~"}, *rows[0]["prompt"]]
    )
    path, limit = tmp_path / "rows.jsonl", max(map(len, sampled)) + 1
    path.write_text("\n".join(map(json.dumps, [rows[0] | {"prompt": longer}, *rows])))
    findings = check_export(path, TRAINERS[method], renderer, limit)
    trainer = trainer_for(method, model, path, tmp_path, max_length=limit)
    assert findings.rows - len(trainer.train_dataset) == findings.dropped == 1


def test_grpo_raises_no_reply_that_was_cut_off(run, tmp_path, monkeypatch):
    """Two right replies fill the limit, and only one of them ends with its last token."""
    project, model, renderer, _, _ = run
    tasks, path = load_tasks(project.results, "train"), tmp_path / "prompts.jsonl"
    row = project.lines("export/rl/train_prompts.jsonl")[0]
    path.write_text(json.dumps(row))
    query = renderer.encode(right(item_in(str(row["prompt"]))))
    replies = [query + renderer.encode(ending) for ending in (EOS, " ")]
    reward = TaskRewarder(tasks)
    settings = {"num_generations": 2, "max_completion_length": len(query) + 1}
    grpo = trainer_for("grpo", model, path, tmp_path, {"reward_funcs": reward}, **settings)
    monkeypatch.setattr(grpo, "_generate_single_turn", lambda *_, **__: (replies, None, None))
    grpo.train()
    ended, cut_off = grpo._logs["advantages"]
    assert cut_off < 0 < ended


def test_a_grpo_step_on_the_sampled_prompts(run, tmp_path):
    project, model, _, sampled, form = run
    name = "round0/rl/rendered/planner" if form else "rl/train_prompts"
    reward = TaskRewarder(load_tasks(project.results, "train"))
    path, extra = project.results / f"export/{name}.jsonl", {"reward_funcs": reward}
    trainer = trainer_for("grpo", model, path, tmp_path, extra, num_generations=2, max_completion_length=4)
    inputs = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: inputs.append(ids[0].tolist())
    )
    assert trainer.train().global_step == 1
    assert inputs[0] and all(prompt in sampled for prompt in inputs[0])
