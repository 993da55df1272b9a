from transformers import AutoTokenizer

from support.project import Project
from support.real_model import small_real_model


def test_one_tiny_job_on_smollm2(tmp_path):
    model = small_real_model(tmp_path / "model")
    models = {"small": {"engine": "transformers", "model": model}}
    stage = {"name": "planner", "model": "small", "prompt": "planner", "k": 2, "max_tokens": 24}
    project = Project(tmp_path, train=1, models=models, stages=[stage])
    project.run("results/round0/train/stages/planner/grades/0.parquet")
    (prompt,) = project.table("round0/train/stages/planner/prompts/*").rows(named=True)
    assert prompt["text"] == AutoTokenizer.from_pretrained(model).apply_chat_template(
        prompt["messages"], add_generation_prompt=True, tokenize=False
    )
    samples = project.table("round0/train/stages/planner/samples/*").rows(named=True)
    assert len(samples) == 2
    for sample in samples:
        assert sample["text"].strip()
        assert 0 < len(sample["token_ids"]) == len(sample["logprobs"]) <= 24
    assert project.table("round0/train/stages/planner/grades/*")["reward"].null_count() == 0
