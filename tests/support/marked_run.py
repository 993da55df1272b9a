"""A finished run with mistakes, doubted right answers and a disputed task."""

import re
from dataclasses import replace

from rollmill.core.records import Grade
from rollmill.core.task import Task
from rollmill.environments.sql.task import SqlTask
from rollmill.store.tables import read_rows, write_rows
from support.project import question
from support.worked_run import finish, planner_alone

OTHER_GOLD = "SELECT '<img src=x onerror=alert(1)>'"
# Of four samples. On item 1, three agree in two wordings. On item 2 only half do, and on item 3 errors do.
ANSWERS = {
    1: ["SELECT name FROM item WHERE id = 1"] * 2 + ["SELECT name FROM item WHERE 1 = id", "SELECT nope"],
    2: ["SELECT price FROM item WHERE id = 3"] * 2 + ["SELECT price FROM item WHERE id = 2", "SELECT 1.0"],
    3: ["SELECT nope"] * 3 + ["SELECT price, name FROM item WHERE id = 3"],
}


def rewrite(path, kind, change):
    write_rows(path, kind, [change(row) for row in read_rows(path, kind)])


def as_if_probed(grade):
    if not grade.correct:
        return grade
    is_constant = "FROM" not in grade.answer
    return replace(grade, fragile=is_constant, flags=["hard_coded"] if is_constant else [])


def with_other_gold(task):
    shown = replace(task.shown, golds=[*task.shown.golds, OTHER_GOLD])
    return replace(SqlTask.of(task), other_golds=[OTHER_GOLD], shown=shown)


def marked_run(folder):
    def answer(prompt, seed):
        return ANSWERS[int(re.search(r"item (\d) cost", prompt)[1])][seed % 4]

    questions = [question(item) | {"task_id": f"item{item}"} for item in ANSWERS]
    _, config = planner_alone(folder, answer, questions, stage={"k": 4}, evaluation={"greedy": True})
    rewrite(config.output / "round0/dev/stages/planner/grades/0.parquet", Grade, as_if_probed)
    rewrite(config.output / "tasks.parquet", Task, with_other_gold)
    return finish(config)
