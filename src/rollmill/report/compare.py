"""Two results folders, paired on the held-out tasks that they share, and what `rollmill compare` prints."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python
from rich.console import Console, RenderableType
from rich.text import Text

from rollmill.core.config import Config
from rollmill.core.config.environments import BUILT_IN
from rollmill.core.errors import InputError
from rollmill.core.plan import RolloutSet, Round
from rollmill.core.task import TRAIN_SPLIT
from rollmill.environments.loader import task_type
from rollmill.report.catalog import Connection, literal, open_catalog, records, statement
from rollmill.report.figures import Comparison, StageFigures, Summary, read_summary
from rollmill.report.headline import change_in_words, level_in_words, power_in_words
from rollmill.report.statistics import (
    SeededScores,
    adjusted,
    compare_rounds,
    shared_tasks,
    task_change,
    task_means,
)
from rollmill.report.terminal import plain_table, printable
from rollmill.report.wording import counted, percent
from rollmill.store.layout import Layout
from rollmill.store.legacy import upgraded_settings
from rollmill.store.secrets import hidden, is_hidden

TaskRow = Mapping[str, Any]
LISTED_EACH_WAY = 10
_TITLES = {
    "better": "B is better than A.",
    "worse": "B is worse than A.",
    "no_gain": "B is no better than A.",
    "cannot_tell": "These tasks cannot tell B from A.",
}
UNSET, HIDDEN = "(not set)", "(hidden)"
_NAMED_BY = {"data": "split", "stages": "name", "pairs": "name"}


@dataclass(frozen=True, kw_only=True)
class HeldOutTree:
    """A round's rollouts on one split, under all of its training seeds."""

    pooled: RolloutSet
    stored: list[str]  # the name of each seed's tree
    by_seed: SeededScores
    accuracy: dict[str, float]  # by task, as a mean over the seeds
    prompts: dict[str, str]  # by task: the id of its first group, which is a digest of the prompt
    weights: dict[str, str]  # by stage: the model's fingerprint


@dataclass(frozen=True, kw_only=True)
class FinishedRun:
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


def read_finished_run(folder: Path) -> FinishedRun:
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
            "SELECT * REPLACE (coalesce(cluster, task_id) AS cluster) "
            "FROM tasks SEMI JOIN clustered USING (task_id) "
            f"WHERE {held_out}",
        )
        trees = records(connection, f"FROM trees WHERE {held_out} ORDER BY position")
        pooled: dict[RolloutSet, list[TaskRow]] = {}
        for tree in trees:
            own = RolloutSet(Round.named(tree["round"]).pooled, tree["split"], tree["greedy"])
            pooled.setdefault(own, []).append(tree)
        settings = stored_settings(config)
        # The rule that was used, which a config need not name.
        settings["grading"]["rule"] = rule if any(task["shown"]["rule"] for task in tasks) else None
        return FinishedRun(
            folder=folder,
            version=version,
            settings=settings,
            tasks={task["task_id"]: task for task in tasks},
            trees={
                each.name: _read_tree(connection, each, rows, settings["seed"])
                for each, rows in pooled.items()
            },
        )


def _read_tree(
    connection: Connection, pooled: RolloutSet, trees: Sequence[Mapping[str, Any]], run_seed: int
) -> HeldOutTree:
    def lookup(select: str, tree: Mapping[str, Any] = trees[0]) -> dict[str, Any]:
        return dict(
            connection.execute(f"{select} WHERE tree = {literal(tree['tree'])} GROUP BY ALL").fetchall()
        )

    by_seed: dict[int | None, dict[str, float]] = {}
    for tree in trees:
        round_ = Round.named(tree["round"])
        seed = run_seed if round_.seed is None and round_.index > 0 else round_.seed
        by_seed[seed] = lookup("SELECT task_id, accuracy FROM clustered", tree)
    return HeldOutTree(
        pooled=pooled,
        stored=[tree["tree"] for tree in trees],
        by_seed=by_seed,
        accuracy=task_means(by_seed, shared_tasks(by_seed)),
        prompts=lookup("SELECT task_id, min(group_id) FILTER (path = '0') FROM nodes"),
        weights=lookup("SELECT stage, min(model) FROM samples"),
    )


class TwoRuns:
    """Every difference is `b` minus `a`."""

    def __init__(self, a: FinishedRun, b: FinishedRun) -> None:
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

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """One for each of `trees`."""
        clusters = {task_id: task["cluster"] for task_id, task in self.a.tasks.items()}
        sides = [(tree.a, tree.b) for tree in self.trees]
        return adjusted(
            [
                compare_rounds("runs", b.pooled, a.pooled.round, a.by_seed, b.by_seed, clusters)
                for a, b in sides
            ]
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
        if any(read_summary(run.folder).scale for run in (self.a, self.b)):
            yield "`score` does not say what is correct, so accuracy here only counts rewards of 1 or more."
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


def _fields(task: TaskRow, part: str) -> object:
    """`part` is inputs or target. The catalog has a built-in environment's in columns of their own."""
    if task["environment"] not in BUILT_IN:
        return json.loads(task[f"{part}_json"] or "null")
    return [task.get(name) or None for name in getattr(task_type(task["environment"]), part.upper())]


def _environment(task: TaskRow) -> object:
    """Without its path, as a copy of the same code grades alike."""
    if not (own := json.loads(task["definition"] or "null")):
        return task["environment"]
    entry = hidden({"environments": {"own": {"class": own["place"], **own["options"]}}})["environments"][
        "own"
    ]
    return task["environment"], entry.pop("class").rpartition(":")[2], own["code"], entry


_TRAITS: dict[str, Callable[[TaskRow], object]] = {
    "The environment's code or options differ": _environment,
    "The questions differ": lambda task: (task["question"], _fields(task, "inputs")),
    "The gold answers differ": lambda task: _fields(task, "target"),
    # In earlier results, the digest of a user's task only repeats the three above.
    "The databases or repositories differ": lambda task: (
        task["definition"] is None and task["content_digest"]
    ),
}


def print_two_runs(runs: TwoRuns) -> None:
    summaries = {"A": read_summary(runs.a.folder), "B": read_summary(runs.b.folder)}
    sections = [
        iter([f"A  {runs.a.folder}", f"B  {runs.b.folder}"]),
        *map(_finding, runs.trees, runs.comparisons),
        _settings(runs),
        _costs(runs, summaries),
        *(_changed_tasks(runs, tree) for tree in runs.trees),
    ]
    console = Console(highlight=False, markup=False, emoji=False)
    for position, parts in enumerate(filter(None, map(list, sections))):
        if position:
            console.print()
        for part in parts:
            if isinstance(part, str):  # unbroken, so that a command can be copied
                console.print(printable(part), soft_wrap=True)
            else:
                console.print(part)


def _finding(tree: SharedTree, found: Comparison) -> Iterator[RenderableType]:
    a, b = (
        level_in_words(
            {seed: fmean(map(own.__getitem__, tree.task_ids)) for seed, own in side.by_seed.items()}
        )
        for side in (tree.a, tree.b)
    )
    yield Text(f"{tree.name}: {_TITLES[found.finding]}", "bold")
    yield f"Accuracy is {a} in A and {b} in B: {change_in_words(found)}."
    yield power_in_words([found])


def _settings(runs: TwoRuns) -> Iterator[RenderableType]:
    table = plain_table("Setting", "A", "B", labels=3)
    for changed in changed_settings(runs.a.settings, runs.b.settings):
        table.add_row(*(Text(printable(cell)) for cell in changed))
    yield table if table.row_count else "No setting differs."
    # A checkpoint or a template can change under the same name.
    retrained = {
        stage: None
        for tree in runs.trees
        for stage, weights in sorted(tree.a.weights.items())
        if tree.b.weights.get(stage, weights) != weights
    }
    if retrained:
        yield f"These stages sampled from different models: {', '.join(retrained)}."
    reworded = {
        each for tree in runs.trees for each in tree.task_ids if tree.a.prompts[each] != tree.b.prompts[each]
    }
    if reworded:
        yield f"The first prompt differs for {counted(len(reworded), 'task')}."


def _costs(runs: TwoRuns, summaries: dict[str, Summary]) -> Iterator[RenderableType]:
    table = plain_table("Cost", "run", "samples", "prompt tokens", "generated tokens", labels=2)
    for tree in runs.trees:
        for label, own in (("A", tree.a), ("B", tree.b)):
            table.add_row(tree.name, label, *_sums(_stages(summaries[label], own.stored)))
    if any(len(summary.trees) > 1 for summary in summaries.values()):
        for label, summary in summaries.items():
            table.add_row("whole run", label, *_sums(_stages(summary, None)))
    yield table
    for label, summary in summaries.items():
        if uncounted := sum(stage.uncounted for stage in _stages(summary, None)):
            yield f"{label}: generated tokens leave out {counted(uncounted, 'sample')} with no count."
        yield from (f"{label}: {bill.sentence}" for bill in summary.bills)


def _stages(summary: Summary, names: Sequence[str] | None) -> list[StageFigures]:
    return [stage for tree in summary.trees if not names or tree.tree in names for stage in tree.stages]


def _sums(stages: Sequence[StageFigures]) -> Iterator[str]:
    for count in ("samples", "prompt_tokens", "completion_tokens"):
        yield f"{sum(getattr(stage, count) for stage in stages):,}"


def _changed_tasks(runs: TwoRuns, tree: SharedTree) -> Iterator[RenderableType]:
    changes = {each: task_change(tree.a.accuracy[each], tree.b.accuracy[each]) for each in tree.task_ids}
    largest_first = sorted(changes, key=lambda each: -abs(changes[each]))
    better = [each for each in largest_first if changes[each] > 0]
    worse = [each for each in largest_first if changes[each] < 0]
    if not (listed := better[:LISTED_EACH_WAY] + worse[:LISTED_EACH_WAY]):
        return
    table = plain_table("Task", "A", "B", "question")
    table.columns[0].no_wrap = True
    table.columns[-1].justify = "left"
    for each in listed:
        question = Text(printable(" ".join(runs.b.tasks[each]["question"].split())))
        question.truncate(100, overflow="ellipsis")
        scores = (percent(own.accuracy[each]) for own in (tree.a, tree.b))
        table.add_row(Text(printable(each)), *scores, question)
    title = f"{tree.name}: B did better on {counted(len(better), 'task')} and worse on {len(worse):,}."
    yield Text(title, "bold")
    yield table
    if unlisted := len(better) + len(worse) - len(listed):
        yield f"These changed most, and {unlisted:,} more are not listed."
    yield "To read a task in each run:"
    yield from (
        _show_command(run, own.stored[0], listed[0]) for run, own in ((runs.a, tree.a), (runs.b, tree.b))
    )


def _show_command(run: FinishedRun, tree: str, task_id: str) -> str:
    name = ["--", task_id] if task_id.startswith("-") else [task_id]
    return "  " + shlex.join(["rollmill", "show", "-r", str(run.folder), "--tree", tree, *name])


class ChangedSetting(NamedTuple):
    key: str
    a: str
    b: str


def stored_settings(stored: str) -> dict[str, Any]:
    """Keys that the writing release did not have get their defaults, so that they are no difference."""
    settings = upgraded_settings(json.loads(stored))
    with suppress(ValidationError):  # a later release's keys are compared as they were stored
        settings = _plain(Config.model_validate(settings))
    settings = hidden(settings)  # earlier releases stored them as they were
    del settings["output"]
    return settings | {key: _by_name(settings[key], name) for key, name in _NAMED_BY.items()}


def changed_settings(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[ChangedSetting]:
    orders = [
        ", ".join(name for name in own["stages"] if name in other["stages"])
        for own, other in ((a, b), (b, a))
    ]
    if orders[0] != orders[1]:
        yield ChangedSetting("order of stages", *orders)
    yield from _changes(a, b, "")


def _changes(a: Mapping[str, Any], b: Mapping[str, Any], prefix: str) -> Iterator[ChangedSetting]:
    for name in {**a, **b}:
        key, old, new = prefix + name, a.get(name), b.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, f"{key}.")
        elif old != new or (name in a) != (name in b):
            yield ChangedSetting(key, *(_shown(own[name]) if name in own else UNSET for own in (a, b)))


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return "(set)"
    if any(map(is_hidden, value if isinstance(value, list) else [value])):
        return HIDDEN
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _plain(value: object) -> Any:
    """Unlike a dump, this keeps the keys that are left out at their default."""
    if isinstance(value, BaseModel | dict):
        return {key: _plain(each) for key, each in dict(value).items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else to_jsonable_python(value)


def _by_name(sections: list[dict[str, Any]], name: str) -> dict[str, Any]:
    """Matched by position, one added stage would make all later ones differ."""
    named, seen = {}, Counter[str]()
    for section in sections:
        label = section[name]
        named[f"{label}[{seen[label]}]" if seen[label] else label] = section
        seen[label] += 1
    return named
