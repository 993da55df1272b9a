"""A selector's SFT rows and pairs. They are written from its line-ups, and hold no sample of its own."""

from collections.abc import Iterator

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.plan import Tree
from rollmill.exports.lineups import lineups
from rollmill.exports.stored_groups import ExportRow, assistant
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import open_thought
from rollmill.prompts.templates import StageTemplate, choice_variables
from rollmill.rollout.credit import Ledger
from rollmill.rollout.replay import as_sampled
from rollmill.rollout.stored import shards
from rollmill.rollout.tree import task_trees
from rollmill.tasks.replies import Reply


def choice_rows(
    config: Config, tree: Tree, stage: Stage, renderer: Renderer, sets: int, *, as_pairs: bool
) -> Iterator[ExportRow]:
    template, chat_format = StageTemplate(stage), config.models[stage.model].chat_format
    for ledger in _ledgers(config, tree, stage):
        task = ledger.tree.task
        for lineup in lineups(ledger, sets, config.seed):
            candidates = [each.candidate for each in lineup.shown]
            messages = template.messages(choice_variables(task, chat_format, candidates))
            text = renderer.render(messages)
            right, wrong = (
                as_sampled(Reply(lineup.reply(each)), open_thought(text))
                for each in (lineup.right, lineup.rival)
            )
            replies: ExportRow = {"completion": assistant(right)}
            if as_pairs:
                replies = {
                    "chosen": assistant(right),
                    "rejected": assistant(wrong),
                    "margin": lineup.margin,
                    "chosen_id": lineup.right.sample_id,
                    "rejected_id": lineup.rival.sample_id,
                }
            yield {
                "prompt": messages,
                **replies,
                "task_id": task.task_id,
                "family": task.family,
                "stage": stage.name,
                "candidates": [each.sample_id for each in lineup.shown],
                "sampled_tokens": len(renderer.encode(text + right)) if renderer.has_tokenizer else None,
            }


def _ledgers(config: Config, tree: Tree, stage: Stage) -> Iterator[Ledger]:
    for shard in shards(config, tree):
        for each in task_trees(shard, ancestors(config, stage)):
            if each.task.trainable and stage.applies_to(each.task.environment, each.task.family):
                yield Ledger(each)
