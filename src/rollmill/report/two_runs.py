"""Two results folders, paired on the held-out tasks that they share."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.core.errors import InputError
from rollmill.core.task import COLUMN_TARGET, TRAIN_SPLIT
from rollmill.report.changed_settings import changed_settings, stored_settings
from rollmill.report.duck import Connection, literal, records, statement
from rollmill.report.figures import Comparison
from rollmill.report.reader import open_catalog
from rollmill.report.statistics import compare_scores
from rollmill.report.wording import counted
from rollmill.store.layout import Layout
from rollmill.store.secrets import hidden

TaskRow = Mapping[str, Any]  # an earlier release's lacks the newer columns


@dataclass(frozen=True, kw_only=True)
class HeldOutTree:
    round: str
    split: str
    greedy: bool
    accuracy: dict[str, float]  # by task
    prompts: dict[str, str]  # by task: the id of its first group, which is a digest of the prompt
    weights: dict[str, str]  # by stage: the model's fingerprint


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: Path
    version: str
    settings: dict[str, Any]
    tasks: dict[str, TaskRow]  # the held-out ones that ran, each with its `cluster`
    trees: dict[str, HeldOutTree]


@dataclass(frozen=True)
class SharedTree:
    name: str
    a: HeldOutTree
    b: HeldOutTree
    task_ids: list[str]


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give two results folders.")
    if not (catalog := Layout(folder).catalog).is_file():
        raise InputError(
            f"{folder} has no {catalog.name}. Give a config's `output` folder, after `rollmill run report`."
        )
    held_out = f"split <> {literal(TRAIN_SPLIT)}"
    with open_catalog(folder) as connection:
        connection.execute(statement("clustered"))
        ((version, rule, config),) = connection.execute("SELECT rollmill, rule, config FROM run").fetchall()
        tasks = records(
            connection,
            "FROM tasks JOIN (SELECT DISTINCT task_id, cluster FROM clustered) USING (task_id) "
            f"WHERE {held_out}",
        )
        trees = records(connection, f"FROM trees WHERE {held_out} ORDER BY position")
        settings = stored_settings(config)
        # The rule that was used, which a config need not name.
        settings["grading"]["rule"] = rule if any(task["gold_sql"] for task in tasks) else None
        return Run(
            folder=folder,
            version=version,
            settings=settings,
            tasks={task["task_id"]: task for task in tasks},
            trees={tree["tree"]: _read_tree(connection, tree) for tree in trees},
        )


def _read_tree(connection: Connection, tree: Mapping[str, Any]) -> HeldOutTree:
    def lookup(select: str) -> dict[str, Any]:
        return dict(
            connection.execute(f"{select} WHERE tree = {literal(tree['tree'])} GROUP BY ALL").fetchall()
        )

    return HeldOutTree(
        round=tree["round"],
        split=tree["split"],
        greedy=tree["greedy"],
        accuracy=lookup("SELECT task_id, accuracy FROM clustered"),
        prompts=lookup("SELECT task_id, min(group_id) FILTER (path = '0') FROM nodes"),
        weights=lookup("SELECT stage, min(model) FROM samples"),
    )


class TwoRuns:
    """Every difference is `b` minus `a`."""

    def __init__(self, a: Run, b: Run) -> None:
        self.a, self.b = a, b
        self._in_both = [
            SharedTree(name, own, b.trees[name], sorted(own.accuracy.keys() & b.trees[name].accuracy))
            for name, own in a.trees.items()
            if name in b.trees
        ]
        if not self._in_both:
            held = " ".join(f"{run.folder} has {', '.join(run.trees) or 'none'}." for run in (a, b))
            raise InputError(f"The two runs share no held-out tree. {held}")
        self.trees = [tree for tree in self._in_both if tree.task_ids]
        if not self.trees:
            first = self._in_both[0]
            raise InputError(
                f"The two runs share no held-out task. In {first.name}, {a.folder} scored "
                f"{counted(len(first.a.accuracy), 'task')} and {b.folder} {len(first.b.accuracy):,}, "
                "and no `task_id` is in both."
            )

    def comparison(self, tree: SharedTree) -> Comparison:
        found = compare_scores(
            (self.a.tasks[each]["cluster"], tree.a.accuracy[each], tree.b.accuracy[each])
            for each in tree.task_ids
        )
        own = tree.b
        return Comparison(
            kind="runs",
            round=own.round,
            against=tree.a.round,
            split=own.split,
            greedy=own.greedy,
            **vars(found),
        )

    def warnings(self) -> Iterator[str]:
        """Why a difference may come from something other than the answers."""
        rules = [
            f"{each.key} is {each.a} in A and {each.b} in B"
            for each in changed_settings(self.a.settings, self.b.settings)
            if each.key.startswith("grading.")
            and each.key not in ("grading.preview", "grading.probes")  # which decide no verdict
        ]
        if rules:
            yield f"The grading rules differ, so one answer may get two scores: {'; '.join(rules)}."
        if self.a.version != self.b.version:
            yield (
                f"A was made by rollmill {self.a.version} and B by {self.b.version}, "
                "so the code that graded them may differ."
            )
        yield from self._unshared()
        shared = sorted({each for tree in self.trees for each in tree.task_ids})
        for what, read in _TRAITS.items():
            if unlike := [each for each in shared if read(self.a.tasks[each]) != read(self.b.tasks[each])]:
                yield (
                    f"{what} for {len(unlike):,} of {counted(len(shared), 'shared task')}, "
                    f"such as {unlike[0]}. They are compared all the same."
                )

    def _unshared(self) -> Iterator[str]:
        for label, own, other in (("A", self.a, self.b), ("B", self.b, self.a)):
            if alone := [name for name in own.trees if name not in other.trees]:
                yield f"Only {label} has these trees, which are left out: {', '.join(alone)}."
        alike: dict[tuple[int, ...], list[str]] = {}
        for tree in self._in_both:
            counts = len(tree.a.accuracy), len(tree.b.accuracy), len(tree.task_ids)
            if len(set(counts)) > 1:
                alike.setdefault(counts, []).append(tree.name)
        for (in_a, in_b, shared), names in alike.items():
            yield (
                f"The tasks differ in {', '.join(names)}: A scored {in_a:,} and B {in_b:,}. "
                + (f"The comparison is on the {shared:,} in both." if shared else "None is in both.")
            )


def _fields(task: TaskRow, columns: Sequence[str], user_fields: str) -> object:
    return [task.get(column) or None for column in columns], json.loads(task.get(user_fields) or "null")


def _environment(task: TaskRow) -> object:
    """Without its path, as a copy of the same code grades alike."""
    if not (own := json.loads(task.get("definition") or "null")):
        return task["environment"]
    entry = hidden({"environments": {"own": {"class": own["place"], **own["options"]}}})["environments"][
        "own"
    ]
    return task["environment"], entry.pop("class").rpartition(":")[2], own["code"], entry


_TRAITS: dict[str, Callable[[TaskRow], object]] = {
    "The environment's code or options differ": _environment,
    "The questions differ": lambda task: _fields(task, ("question", "evidence"), "inputs_json"),
    "The gold answers differ": lambda task: _fields(task, COLUMN_TARGET, "target_json"),
    # In earlier results, the digest of a user's task only repeats the three above.
    "The databases or repositories differ": lambda task: (
        task.get("definition") is None and task["content_digest"]
    ),
}
