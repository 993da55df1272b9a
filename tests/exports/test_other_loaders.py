"""verl and the Tinker cookbook read their files with their own loaders, in an environment of their own."""

import json
import os
import subprocess

import pytest

from support.exported import exported, item_in, right
from support.tiny_model import make_tokenizer

pytestmark = [pytest.mark.opt_in, pytest.mark.slow]

VERL = """
import json, sys
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.utils.import_utils import load_extern_object

folder, model, answer = sys.argv[1:]
settings = OmegaConf.create({"cache_dir": f"{folder}/cache", "filter_overlong_prompts_workers": 1})
rows = RLHFDataset(f"{folder}/train.parquet", AutoTokenizer.from_pretrained(model), settings)
compute_score = load_extern_object(f"{folder}/compute_score.py", "compute_score")
rows = [rows[position] for position in range(len(rows))]
scores = [
    compute_score(
        data_source=row["data_source"],
        solution_str=answer,
        ground_truth=row["reward_model"]["ground_truth"],
        extra_info=row["extra_info"],
    )["score"]
    for row in rows
]
print(json.dumps([[row["raw_prompt"] for row in rows], scores]))
"""
TINKER = """
import json, sys
from tinker_cookbook.preference.preference_datasets import ComparisonBuilderFromJsonl

builder = ComparisonBuilderFromJsonl(train_path=sys.argv[1])
read = map(builder.example_to_labeled_comparison, builder.get_train_and_test_datasets()[0])
print(json.dumps([vars(each.comparison) | {"label": each.label} for each in read]))
"""


def answer_of(variable, program, *arguments):
    python = os.environ.get(variable) or pytest.skip(f"{variable} is not set; see docs/limits.md")
    done = subprocess.run([python, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loaders")
    return exported(folder, make_tokenizer(folder / "model"), exports={"tinker": True})[0]


def test_verl_reads_the_prompts_and_the_reward(project):
    arguments = project.results / "export/rl", project.folder / "model", right(1)
    prompts, scores = answer_of("ROLLMILL_VERL_PYTHON", VERL, *arguments)
    assert prompts == [row["prompt"] for row in project.lines("export/rl/train_prompts.jsonl")]
    assert scores == [item_in(str(prompt)) == 1 for prompt in prompts]


def test_tinker_reads_the_pairs(project):
    read = answer_of(
        "ROLLMILL_TINKER_PYTHON", TINKER, project.results / "export/round0/pairs/tinker/plans.jsonl"
    )
    assert read and read == [
        {
            "prompt_conversation": p["prompt"],
            "completion_A": p["chosen"],
            "completion_B": p["rejected"],
            "label": "A",
        }
        for p in project.lines("export/round0/pairs/plans.jsonl")
    ]
