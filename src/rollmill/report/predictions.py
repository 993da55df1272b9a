"""Writes the answers that a held-out tree chose or voted for, as a benchmark's own grader reads them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.core.task import Task
from rollmill.environments.loader import Environments
from rollmill.rollout.stored import Shard, shards
from rollmill.rollout.tree import ByTask
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows


def write_predictions(config: Config, tree: Tree) -> None:
    answers = {task_id: answer for shard in shards(config, tree) for task_id, answer in _answers(shard)}
    questions: dict[Path, list[Task]] = defaultdict(list)
    for task in read_rows(Layout(config.output).questions, Task, without=["schema"]):
        if task.split == tree.split:
            questions[Path(task.source)].append(task)
    with Environments.of(config) as environments:
        for name in dict.fromkeys(stage.environment for stage in config.stages):
            environment = environments[name]
            for source, paths in Layout(config.output).predictions(
                config, tree, environment.prediction_suffixes
            ):
                own = {
                    t.task_id: answers[t.task_id]
                    for t in questions[source]
                    if t.environment == name and t.task_id in answers
                }
                for path, text in zip(paths, environment.predictions(questions[source], own), strict=True):
                    write_text(path, text)


def _answers(shard: Shard) -> Iterator[tuple[str, str]]:
    stages = [stage.name for stage in shard.config.stages if stage.output == "answer"]
    all_grades, all_scores = [ByTask(shard.grades(stage)) for stage in stages], ByTask(shard.scores())
    for task_id in shard.tasks():
        grades = {grade.sample_id: grade for table in all_grades for grade in table.take(task_id)}
        for score in all_scores.take(task_id):
            winner_id = score.chosen_id or score.voted_id
            winner = grades[winner_id] if score.is_final and winner_id else None
            # An official grader may run an answer with no guard, so it must never see one that we refused.
            if winner and winner.answer and winner.status not in ("refused", "no_sql"):
                yield task_id, winner.answer
