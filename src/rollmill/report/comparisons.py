"""Which rounds, arms and stages are compared, and on what."""

import itertools
from collections.abc import Iterator
from typing import Literal

from rollmill.core.plan import Plan, Round, Tree
from rollmill.core.task import TRAIN_SPLIT
from rollmill.report.duck import Connection, literal
from rollmill.report.figures import Comparison, Difference
from rollmill.report.statistics import compare_scores


def comparisons(connection: Connection, plan: Plan) -> Iterator[Comparison]:
    """Reads the table that `clustered.sql` makes."""
    for tree in plan.trees:
        for kind, other in _rivals(plan, tree.round) if tree.split != TRAIN_SPLIT else ():
            rows = connection.execute(
                "SELECT new.cluster, old.accuracy, new.accuracy "
                "FROM clustered AS new JOIN clustered AS old USING (task_id) "
                f"WHERE new.tree = {literal(tree.name)} "
                f"AND old.tree = {literal(Tree(other, tree.split, tree.greedy).name)}"
            ).fetchall()
            if rows:
                yield Comparison(
                    kind=kind,
                    round=tree.round.name,
                    against=other.name,
                    split=tree.split,
                    greedy=tree.greedy,
                    **vars(compare_scores(rows)),
                )


def stage_gains(connection: Connection, tree: Tree) -> dict[str, Difference]:
    """Each later stage against the one that answered the same task before it. Reads `clustered` too."""
    rows = connection.execute(
        "SELECT stage, cluster, lag(scores.accuracy) OVER (PARTITION BY task_id ORDER BY position) AS draft, "
        "scores.accuracy FROM scores JOIN stages USING (stage) JOIN clustered USING (tree, task_id) "
        f"WHERE tree = {literal(tree.name)} QUALIFY draft IS NOT NULL ORDER BY position"
    ).fetchall()
    return {
        stage: compare_scores(row[1:] for row in own)
        for stage, own in itertools.groupby(rows, lambda row: row[0])
    }


def _rivals(plan: Plan, round_: Round) -> Iterator[tuple[Literal["previous", "first", "arms"], Round]]:
    if round_ != plan.rounds[0]:
        yield "previous", round_.previous
    if round_.index > 1:
        yield "first", Round(0)
    for earlier in itertools.takewhile(lambda each: each != round_, plan.rounds):
        if earlier.index == round_.index:
            yield "arms", earlier
