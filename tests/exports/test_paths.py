import subprocess
import sys

import pytest

from rollmill.core.config import parse_config
from rollmill.core.errors import ConfigError
from rollmill.core.plan import Plan, Round
from rollmill.exports.paths import export_files, gold_sft_files, rl_prompt_files, training_file


def configured(temperature=0.7, **settings):
    return parse_config(
        {
            "data": [{"split": "train", "path": "t.json"}, {"split": "dev", "path": "d.json"}],
            "models": {"m": {"model": "some/model"}},
            "stages": [
                {"name": "planner", "model": "m", "prompt": "planner", "k": 4, "temperature": temperature},
                {"name": "fixer", "model": "m", "prompt": "fixer", "k": 2},
            ],
            "pairs": [{"name": "plans", "stage": "planner"}],
        }
        | settings
    )


def all_files(config):
    trees = [path for tree in Plan(config).train_trees for path in export_files(config, tree)]
    return [*trees, *rl_prompt_files(config), *gold_sft_files(config)]


@pytest.mark.parametrize(
    ("recipe", "exports", "expected"),
    [
        ({"method": "orpo", "data": "plans"}, {}, "round1/pairs/plans.jsonl"),
        ({"method": "sft"}, {}, "round1/sft/planner.jsonl"),
        ({"method": "sft", "data": "gold"}, {}, "gold/planner.jsonl"),
        ({"method": "grpo"}, {}, "rl/train_prompts.jsonl"),
        ({"method": "grpo"}, {"mixed_only": True}, "round1/rl/train_prompts.jsonl"),
    ],
)
def test_what_a_recipe_needs_is_exported_unasked(recipe, exports, expected):
    config = configured(rounds=3, train={"planner": recipe}, exports=exports)
    path = training_file(config, Round(2), "planner")
    assert (path.as_posix(), path in all_files(config)) == (f"results/export/{expected}", True)


def test_gold_rows_are_listed_only_when_wanted():
    assert gold_sft_files(configured()) == []
    config = configured(warm_start={"planner": {"method": "sft"}})
    assert training_file(config, Round(0), "planner") in gold_sft_files(config)


@pytest.mark.parametrize(
    ("exports", "message"),
    [
        ({"split": "dev"}, "exports.split: only the `train` split"),
        ({"sft": ["planer"]}, "exports.sft: .*Did you mean 'planner'"),
        ({"gold_sft": ["fixer"]}, "exports.gold_sft: .*first stage"),
        ({"gold_reply": "SQL"}, "exports.gold_reply: it must hold"),
        ({"groups": ["planner"]}, "exports.groups: .*mixes temperatures"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_any_job(exports, message):
    with pytest.raises(ConfigError, match=message):
        all_files(configured([0.5, 1.0], exports=exports))


def test_listing_files_imports_nothing_heavy():
    heavy = {"pyarrow", "tokenizers", "jinja2"}
    program = f"import sys, rollmill.exports.paths; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_groups_are_written_by_default_for_a_first_stage_with_a_tokenizer():
    def groups(model, **stage):
        stages = [
            {"name": name, "model": "m", "prompt": name, "k": 2} | stage for name in ("planner", "fixer")
        ]
        config = parse_config(
            {"data": [{"split": "train", "path": "t"}], "models": {"m": model}, "stages": stages}
        )
        return [
            path.stem for path in export_files(config, Plan(config).trees[0]) if path.parent.name == "groups"
        ]

    bare = {
        "engine": "server",
        "url": "http://localhost:1",
        "served_name": "m",
        "revision": "1",
        "chat_format": "qwen",
    }
    assert groups({"model": "some/model"}) == ["planner"]
    assert groups({"model": "some/model"}, temperature=[0.5, 1]) == groups(bare) == []
