"""Preference pairs with their text."""

from collections.abc import Iterator
from typing import Any

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.exports.evidence import is_noise
from rollmill.exports.stored_groups import ExportRow, origin, sampled_tokens, written
from rollmill.exports.tokens import EPISODE_COLUMNS, SIDES
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.stored import shards
from rollmill.rollout.tree import ByTask


def pair_rows(
    config: Config, tree: Tree, pair_set: str, stage: str, renderer: Renderer
) -> Iterator[ExportRow]:
    won, lost = EPISODE_COLUMNS if config.stage(stage).many_turn else SIDES
    if _is_withheld(config, tree, pair_set):
        return
    for shard in shards(config, tree):
        tables: list[ByTask[Any]] = [
            ByTask(shard.pairs(pair_set)),
            ByTask(shard.prompts(stage)),
            ByTask(shard.samples(stage, tokens=False)),
        ]
        for task_id, task in shard.tasks().items():
            pairs, task_prompts, task_samples = (table.take(task_id) for table in tables)
            prompts = {prompt.group_id: prompt for prompt in task_prompts}
            samples = {sample.sample_id: sample for sample in task_samples}
            for pair in pairs if task.trainable else ():
                prompt, chosen, rejected = (
                    prompts[pair.group_id],
                    samples[pair.chosen_id],
                    samples[pair.rejected_id],
                )
                yield {
                    "prompt": prompt.messages,
                    won: written(chosen, prompt, renderer),
                    lost: written(rejected, prompt, renderer),
                    **origin(task, prompt),
                    "margin": pair.margin,
                    "chosen_id": pair.chosen_id,
                    "rejected_id": pair.rejected_id,
                    "chosen_score": pair.chosen_score,
                    "rejected_score": pair.rejected_score,
                    "chosen_leaves": pair.chosen_leaves,
                    "rejected_leaves": pair.rejected_leaves,
                    "chosen_draws": pair.chosen_draws,
                    "chosen_total": pair.chosen_total,
                    "rejected_draws": pair.rejected_draws,
                    "rejected_total": pair.rejected_total,
                    "cross_prompt": pair.cross_prompt,
                    "sampled_tokens": sampled_tokens(chosen, rejected),
                }


def _is_withheld(config: Config, tree: Tree, pair_set: str) -> bool:
    (rules,) = (each for each in config.pairs if each.name == pair_set)
    counts = [each for shard in shards(config, tree) for each in shard.pair_yield(pair_set)]
    return is_noise(rules, sum(each.pairs for each in counts), sum(each.chance_pairs for each in counts))


def as_comparison(row: ExportRow) -> ExportRow:
    """A pair as the Tinker cookbook's `ComparisonBuilderFromJsonl` reads it."""
    comparison = {
        "prompt_conversation": row["prompt"],
        "completion_A": row["chosen"],
        "completion_B": row["rejected"],
    }
    return {"comparison": comparison, "label": "A"} | {
        key: row[key] for key in ("task_id", "chosen_id", "rejected_id")
    }
