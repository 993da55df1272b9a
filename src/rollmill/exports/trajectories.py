"""The tree as JSON lines: one a task, with an entry for each leaf."""

from collections.abc import Iterator
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.core.records import Credit, Leaf
from rollmill.rollout.stored import Shard, shards
from rollmill.rollout.tree import ByTask, TaskTree, task_trees
from rollmill.store.atomic import write_jsonl
from rollmill.store.layout import Layout


def write_trajectories(config: Config, tree: Tree, *, output: Path | None = None) -> None:
    lines = (line for shard in shards(config, tree) for line in _lines(shard))
    write_jsonl(output or Layout(config.output).trajectories(tree.name), lines)


def _lines(shard: Shard) -> Iterator[dict[str, object]]:
    all_credit, all_leaves = ByTask(shard.credit()), ByTask(shard.leaves())
    all_scores = ByTask(shard.scores())
    for tree in task_trees(shard, shard.config.stages):
        task = tree.task
        steps = {credit.sample_id: _step(tree, credit) for credit in all_credit.take(task.task_id)}
        chosen = [score.chosen_id for score in all_scores.take(task.task_id) if score.chosen_id]
        if leaves := all_leaves.take(task.task_id):
            paths = [leaf.path for leaf in leaves if leaf.final_id in chosen]
            yield {
                "task_id": task.task_id,
                "family": task.family,
                "db_id": task.shown.subject,
                "question": task.question,
                "evidence": task.shown.hint,
                "trajectories": [_trajectory(tree, leaf, steps) for leaf in leaves],
                **({"chosen": paths[0]} if paths else {}),
            }


def _trajectory(tree: TaskTree, leaf: Leaf, steps: dict[str, dict[str, object]]) -> dict[str, object]:
    return {
        "path": leaf.path,
        "answer": tree.grades[leaf.final_id].answer if leaf.final_id else None,
        "reward": leaf.reward,
        "correct": leaf.correct,
        "steps": [steps[sample_id] for sample_id in leaf.sample_ids],
    }


def _step(tree: TaskTree, credit: Credit) -> dict[str, object]:
    sample, grade = tree.samples[credit.sample_id], tree.grades[credit.sample_id]
    step: dict[str, object] = {
        "stage": sample.stage,
        "sample_id": sample.sample_id,
        "temperature": sample.temperature,
        "text": sample.text,
        "finish_reason": sample.finish_reason,
        "value": credit.value,
    }
    if any(stage.name == sample.stage and stage.output == "critique" for stage in tree.stages):
        return step | {"verdict": grade.verdict, "sections": grade.sections}
    step |= {
        "answer": grade.answer,
        "status": grade.status,
        "feedback": grade.feedback,
        "reward": grade.reward,
    }
    return step if sample.turns is None else step | {"turns": sample.turns}
