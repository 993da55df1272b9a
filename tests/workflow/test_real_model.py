from support.project import Project


def test_one_tiny_job_on_smollm2(tmp_path):
    models = {"small": {"engine": "transformers", "model": "HuggingFaceTB/SmolLM2-135M-Instruct"}}
    stage = {"name": "planner", "model": "small", "prompt": "planner", "k": 2, "max_tokens": 24}
    project = Project(tmp_path, train=1, models=models, stages=[stage])
    project.snakemake("results/round0/train/stages/planner/grades/0.parquet")
    (prompt,) = project.table("round0/train/stages/planner/prompts/*")["text"]
    assert prompt.startswith("<|im_start|>system\n") and prompt.endswith("<|im_start|>assistant\n")
    samples = project.table("round0/train/stages/planner/samples/*").rows(named=True)
    assert len(samples) == 2
    for sample in samples:
        assert sample["text"].strip()
        assert 0 < len(sample["token_ids"]) == len(sample["logprobs"]) <= 24
    assert project.table("round0/train/stages/planner/grades/*")["reward"].null_count() == 0
