"""The tasks behind each count of the report, read from the catalog's view `cases`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rollmill.environments.explanations import explain
from rollmill.report.duck import Connection, literal, records
from rollmill.report.wording import CASES, OUTCOMES, counted, spaced, tree_label

NO_TREE = ""  # stands for the tree of a task that never ran
_EXPLAINED = ("excluded", "flagged", "doubted", "wrong_by", "probed")
_SLICES = ("family", "difficulty", "database")


@dataclass(frozen=True, kw_only=True)
class Case:
    """One count."""

    title: str
    explanation: str | None
    count: str  # with its unit
    tasks: int


class Cases:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        connection.execute(
            "CREATE TEMP TABLE case_tasks AS SELECT case_id, scope, subject, kind, name, "
            f"coalesce(tree, {literal(NO_TREE)}) AS tree, task_id, count(*) AS count FROM cases GROUP BY ALL"
        )

    def described(self) -> dict[str, Case]:
        rows = records(
            self._connection,
            "SELECT case_id, scope, subject, kind, name, sum(count) AS count, count(*) AS tasks "
            "FROM case_tasks GROUP BY ALL ORDER BY case_id",
        )
        return {row.pop("case_id"): _case(**row) for row in rows}

    def telling_tasks(self, tree: str, most: int) -> list[str]:
        """Each count takes a task in turn, the rarest first, so that a common one crowds out no other."""
        rows = self._connection.execute(
            "SELECT task_id FROM (SELECT task_id, "
            "row_number() OVER (own ORDER BY md5(task_id)) AS turn, count(*) OVER own AS size "
            f"FROM case_tasks WHERE tree = {literal(tree)} AND kind NOT IN {_SLICES} "
            "WINDOW own AS (PARTITION BY case_id)"
            f") GROUP BY task_id ORDER BY min((turn, size)), md5(task_id) LIMIT {most}"
        ).fetchall()
        return [task_id for (task_id,) in rows]

    def marks(self, tree: str, task_ids: Sequence[str]) -> dict[str, dict[str, list[str]]]:
        """By task and count, what was counted: a path, a sample's id, or a pair's two ids."""
        in_tree = "tree IS NULL" if tree == NO_TREE else f"tree = {literal(tree)}"
        rows = self._connection.execute(
            "SELECT DISTINCT task_id, case_id, concat_ws(' ', path, sample_id, chosen_id, rejected_id) "
            f"FROM cases WHERE {in_tree} AND task_id IN ({', '.join(map(literal, task_ids))}) ORDER BY ALL"
        ).fetchall()
        marks: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for task_id, case_id, mark in rows:
            marks[task_id].setdefault(case_id, []).extend([mark] if mark else [])
        return marks


def _case(scope: str, subject: str | None, kind: str, name: str | None, count: int, tasks: int) -> Case:
    phrase, unit = CASES[kind]
    if name and kind in ("outcome", "cut_off", "mistake", "wrong_by"):
        name = OUTCOMES.get(name, spaced(name))
    return Case(
        title=f"{phrase.format(subject=subject, name=name)} ({tree_label(scope) if '/' in scope else scope})",
        explanation=explain(name or "") if kind in _EXPLAINED else None,
        count=counted(count, unit),
        tasks=tasks,
    )
