"""Writes a held-out tree's answers as the official BIRD and Spider graders read them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.core.records import Grade, Leaf
from rollmill.core.task import Task
from rollmill.report.one_line import one_line
from rollmill.report.paths import submissions
from rollmill.rollout.stored import Shard, shards
from rollmill.rollout.tree import ByTask
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows

# A syntax error. A blank would shift Spider's lines, and BIRD's grader would match it to an empty gold.
NO_ANSWER = "NO ANSWER"
BIRD_SEPARATOR = "\t----- bird -----\t"


def write_predictions(config: Config, tree: Tree) -> None:
    answers = {task_id: sql for shard in shards(config, tree) for task_id, sql in _answers(shard)}
    questions: dict[str, list[Task]] = defaultdict(list)
    for task in read_rows(Layout(config.output).questions, Task, without=["schema"]):
        if task.split == tree.split:
            questions[task.source].append(task)
    for submission in submissions(config, tree):
        bird, spider = {}, []
        for task in questions[str(submission.source)]:
            sql = answers.get(task.task_id, NO_ANSWER)
            spider.append(f"{one_line(sql) or NO_ANSWER}\n")
            whole = one_line(sql) if BIRD_SEPARATOR.rstrip() in sql else sql
            bird[task.position] = f"{whole}{BIRD_SEPARATOR}{task.db_id or ''}"
        write_text(submission.bird, json.dumps(bird, indent=1))
        write_text(submission.spider, "".join(spider))


def _answers(shard: Shard) -> Iterator[tuple[str, str]]:
    stages = [
        stage for stage in shard.config.stages if (stage.environment, stage.output) == ("sql", "answer")
    ]
    all_grades, all_leaves = [ByTask(shard.grades(stage.name)) for stage in stages], ByTask(shard.leaves())
    for task_id in shard.tasks():
        grades = {grade.sample_id: grade for table in all_grades for grade in table.take(task_id)}
        winner = _vote(all_leaves.take(task_id), grades)
        # The official graders open a database for writing, so they must never see a refused statement.
        if winner and winner.answer and winner.status not in ("refused", "no_sql"):
            yield task_id, winner.answer


def _vote(leaves: Sequence[Leaf], grades: Mapping[str, Grade]) -> Grade | None:
    """The same vote as in `scores.sql`: the heaviest result, and of equals the earliest."""
    finals = [
        (grades[leaf.final_id], leaf.weight) for leaf in leaves if leaf.final_id and leaf.final_id in grades
    ]
    support: dict[str | None, float] = defaultdict(float)
    for grade, weight in finals:
        if grade.status == "ok" and grade.result_digest:
            support[grade.result_digest] += weight
    return max((grade for grade, _ in finals), key=lambda g: round(support[g.result_digest], 9), default=None)
