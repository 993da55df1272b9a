"""Writes `report.html`: one file that needs no network, with the figures and a sample of the tasks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from rollmill.core.config import Config
from rollmill.core.generation import Message
from rollmill.core.plan import Round
from rollmill.environments.loader import explain
from rollmill.report import wording
from rollmill.report.catalog import Connection, literal, open_catalog, records
from rollmill.report.figures import StageFigures, Summary, TreeFigures, read_summary
from rollmill.report.findings import cache_in_words
from rollmill.report.shown import ShownTask, among, read_prompts, read_rollouts, read_standings, read_tasks
from rollmill.report.wording import CASES, OUTCOMES, counted, round_label, spaced, tree_label
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout

_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
MOST_STEPS = 5
# The trees of a run share each of these equally.
MOST_TASKS = 600
MOST_NODES = 8_000
MOST_BYTES = 6_000_000
# For the tasks that never ran.
MOST_UNSAMPLED = 200
MOST_UNSAMPLED_BYTES = 500_000
TEXT_CHARACTERS = 20_000
# Texts are read whole, and then clipped.
FIRST_READ, READ_BYTES = 8, 40_000_000
NO_TREE = ""  # stands for the tree of a task that never ran
_EXPLAINED = ("excluded", "flagged", "doubted", "wrong_by", "probed", "mistake")
_CHANGES = ("improved", "worsened")
_SLICES = ("family", "difficulty", "database")


def write_report(config: Config, *, output: Path | None = None) -> None:
    summary = read_summary(config.output)
    with open_catalog(config.output) as connection:
        embedded = Embedded(connection, config.output, summary)
    page = _templates().get_template("report.html")
    text = page.render(
        summary=summary,
        ran=[tree for tree in summary.trees if tree.scores],
        config=config,
        tokens=_tokens(summary),
        cached=list(cache_in_words(summary)),
        mistake_tables=mistake_tables(summary),
        embedded=embedded,
    )
    write_text(output or Layout(config.output).report, text)


def _tokens(summary: Summary) -> dict[str, dict[str, Counter[str]]]:
    """Totals by stage and by round."""
    totals: dict[str, dict[str, Counter[str]]] = {
        "stage": defaultdict(Counter),
        "round": defaultdict(Counter),
    }
    for tree in summary.trees:
        for stage in tree.stages:
            for total in (totals["stage"][stage.stage], totals["round"][round_label(tree.round)]):
                total.update(
                    written=stage.completion_tokens, read=stage.prompt_tokens, uncounted=stage.uncounted
                )
                total.update(all=stage.completion_tokens + stage.prompt_tokens)
    return totals


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rollmill.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template is rendered once
    )
    for name in ("percent", "share", "points", "counted", "round_label", "decoding", "tree_label", "compact"):
        templates.filters[name] = getattr(wording, name)
    templates.filters["split_part"] = lambda tree: tree.partition("/")[2]
    templates.filters["pooled"] = lambda name: Round.named(name).pooled.name
    templates.filters["figure"] = wording.figure
    templates.filters["spaced"] = wording.spaced
    templates.tests["reweighed"] = _is_reweighed
    templates.filters["number"] = "{:,}".format
    templates.globals |= {"axis_over": axis_over, "OUTCOMES": wording.OUTCOMES, "FINDINGS": wording.FINDINGS}
    templates.globals["explain"] = explain
    return templates


def _is_reweighed(stage: StageFigures) -> bool:
    """Whether its accuracy reads otherwise than the share of its samples that are right."""
    of_samples = wording.share(stage.outcomes.get("correct", 0), stage.samples - stage.extra_samples)
    return bool(stage.scores and stage.outcomes and wording.percent(stage.scores.accuracy) != of_samples)


@dataclass(frozen=True)
class Axis:
    """A chart's scale. Charts are plain HTML, so that they reflow and follow the colour scheme."""

    ticks: list[float]

    def at(self, value: float) -> str:
        """A CSS length."""
        return f"{100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2f}%"


def axis_over(intervals: Iterable[tuple[float, float]]) -> Axis:
    """Round ticks that hold zero and every interval. The values lie between -1 and 1."""
    ends = [0.0, *(end for interval in intervals for end in interval)]
    for step in _STEPS:
        first, last = math.floor(min(ends) / step + 1e-9), math.ceil(max(ends) / step - 1e-9)
        if last - first <= MOST_STEPS:
            break
    if first == last:
        first, last = -1, 1
    return Axis([round(index * step, 3) for index in range(first, last + 1)])


@dataclass(frozen=True)
class MistakeTable:
    """Of one split and way of sampling, so that its columns can be compared."""

    kinds: list[str]  # the most common first
    stages: dict[str, list[tuple[TreeFigures, StageFigures]]]  # each in every round


def mistake_tables(summary: Summary) -> dict[str, MistakeTable]:
    """By a label such as "dev, greedy". The headline's comes first."""
    alike = defaultdict(list)
    for tree in summary.trees:
        alike[tree.tree.partition("/")[2]].append(tree)
    leading = (summary.headline.tree or "").partition("/")[2]
    tables = {}
    for name in sorted(alike, key=lambda name: name != leading):
        totals, stages = Counter[str](), defaultdict(list)
        for tree in alike[name]:
            for stage in tree.stages:
                # A selector's grades only repeat those of the answers that it chose.
                if stage.output == "answer" and stage.outcomes:
                    totals.update(stage.mistakes)
                    stages[stage.stage].append((tree, stage))
        analysed = {stage: own for stage, own in stages.items() if _is_analysed(own)}
        if totals:
            tables[name.replace(".", ", ")] = MistakeTable(
                [kind for kind, _ in totals.most_common()], analysed
            )
    return tables


def _is_analysed(rounds: list[tuple[TreeFigures, StageFigures]]) -> bool:
    """Wrong answers with no kinds are those of an environment that names none. Zeros would flatter it."""
    return any(stage.mistakes for _, stage in rounds) or all(
        "wrong" not in stage.outcomes for _, stage in rounds
    )


class Embedded:
    """The tasks that the page's browser holds, and the counts that lead to them (the catalog's `cases`)."""

    def __init__(self, connection: Connection, output: Path, summary: Summary) -> None:
        self._connection, self._output = connection, output
        self._tasks: list[dict[str, Any]] = []
        self._lines: dict[str, int] = {}  # prompts repeat their schema, so each is a list of places in this
        self._findings: set[str] = set()
        self._standings: dict[str, list[tuple[object, ...]]] = {}  # by task, in every tree
        self._is_scaled = bool(summary.scale)
        self._bytes = 0
        self.counts: Counter[str] = Counter()  # of tasks, by tree
        connection.execute(
            "CREATE TEMP TABLE case_tasks AS SELECT case_id, scope, subject, kind, name, "
            f"coalesce(tree, {literal(NO_TREE)}) AS tree, task_id, count(*) AS count FROM cases GROUP BY ALL"
        )
        # A task that changed is worth holding on both sides.
        connection.execute(
            "CREATE TEMP TABLE turns AS SELECT tree, against_tree, task_id, turn, size FROM (SELECT *, "
            "row_number() OVER (own ORDER BY md5(task_id)) AS turn, count(*) OVER own AS size "
            f"FROM case_tasks WHERE kind NOT IN {_SLICES} WINDOW own AS (PARTITION BY case_id)) "
            "LEFT JOIN (SELECT tree, task_id, against AS subject, against_tree FROM changes) "
            "USING (tree, task_id, subject)"
        )
        cases = records(
            connection,
            "SELECT case_id, scope, subject, kind, name, sum(count) AS count, count(*) AS tasks "
            "FROM case_tasks GROUP BY ALL ORDER BY case_id",
        )
        self.cases = {row.pop("case_id"): _case(**row) for row in cases}
        ran = [(tree.tree, tree.scores.tasks, tree.stages) for tree in summary.trees if tree.scores]
        for tree, tasks, stages in ran:
            nodes_each = sum(stage.nodes for stage in stages) / tasks
            most = max(1, int(min(MOST_TASKS, MOST_NODES / nodes_each) / len(ran)))
            self._embed(tree, self._telling(tree, most), MOST_BYTES // len(ran))
        if task_ids := self._telling(NO_TREE, MOST_UNSAMPLED):
            self._embed(NO_TREE, task_ids, MOST_UNSAMPLED_BYTES)

    @property
    def task_trees(self) -> int:
        return self.counts.total() - self.counts[NO_TREE]

    def as_script(self) -> str:
        """JSON in which no text can end the script element that holds it."""
        data = {
            "tasks": self._tasks,
            "lines": list(self._lines),
            "cases": self.cases,
            "standings": self._standings,
            "by_reward": self._is_scaled,
            "outcomes": OUTCOMES,
            "explanations": [(kind, explain(kind)) for kind in sorted(self._findings)],
        }
        return msgspec.json.encode(data).decode().replace("<", "\\u003c")

    def _telling(self, tree: str, most: int) -> list[str]:
        """Each count takes a task in turn, the rarest first, so that a common one crowds out no other."""
        rows = self._connection.execute(
            f"SELECT task_id FROM turns WHERE {literal(tree)} IN (tree, against_tree) "
            f"GROUP BY task_id ORDER BY min((turn, size)), md5(task_id) LIMIT {most}"
        ).fetchall()
        return [task_id for (task_id,) in rows]

    def _embed(self, tree: str, task_ids: Sequence[str], room: int) -> None:
        """As many of the tasks as fit in so many bytes."""
        in_tree = "tree IS NULL" if tree == NO_TREE else f"tree = {literal(tree)}"
        wanted = f"{in_tree} AND {among(task_ids)}"
        # By task and count, what was counted: a path, a sample's id, or a pair's two ids.
        marks: dict[str, dict[str, list[str]]] = defaultdict(dict)
        for task_id, case_id, mark in self._connection.execute(
            "SELECT DISTINCT task_id, case_id, concat_ws(' ', path, sample_id, chosen_id, rejected_id) "
            f"FROM cases WHERE {wanted} ORDER BY ALL"
        ).fetchall():
            marks[task_id].setdefault(case_id, []).extend([mark] if mark else [])
        disputed = records(self._connection, f"SELECT task_id, share, sample_id FROM disputed WHERE {wanted}")
        disputes, end = {row.pop("task_id"): row for row in disputed}, self._bytes + room
        standings = read_standings(self._connection, task_ids)
        for task, prompts in self._read(tree, task_ids):
            if task.task_id not in self._standings and len(own := standings.get(task.task_id, [])) > 1:
                self._standings[task.task_id] = [(*each[:-1], *self._places(each.excerpt)) for each in own]
                self._bytes += len(msgspec.json.encode(self._standings[task.task_id]))
            entry = _clipped(msgspec.to_builtins(task))
            entry["prompts"] = {
                group_id: [{"role": each["role"], "lines": self._places(each["content"])} for each in prompt]
                for group_id, prompt in prompts.items()
            }
            self._tasks.append(entry | {"cases": marks[task.task_id], "dispute": disputes.get(task.task_id)})
            self._findings.update(task.flags, *(sample.findings for sample in task.samples.values()))
            self._findings.update([task.excluded.partition(":")[0]] if task.excluded else [])
            self.counts[tree] += 1
            self._bytes += len(msgspec.json.encode(self._tasks[-1]))
            if self._bytes >= end:
                return

    def _read(
        self, tree: str, task_ids: Sequence[str]
    ) -> Iterator[tuple[ShownTask, dict[str, list[Message]]]]:
        """Each task with its prompts. The first few tell how many more can be held at once."""
        if tree == NO_TREE:
            yield from ((task, {}) for task in read_tasks(self._connection, task_ids))
            return
        count, largest = FIRST_READ, 1
        while task_ids:
            some, task_ids = task_ids[:count], task_ids[count:]
            prompts = read_prompts(self._connection, self._output, tree, some)
            for task in read_rollouts(self._connection, tree, some):
                own = {each.group_id: prompts.get(each.group_id, []) for each in task.samples.values()}
                largest = max(largest, len(msgspec.msgpack.encode((task, own))))
                yield task, own
            count = max(READ_BYTES // largest, 1)

    def _places(self, text: str) -> list[int]:
        lines = _clipped(text).split("\n")
        self._bytes += sum(len(line) for line in set(lines) if line not in self._lines)
        return [self._lines.setdefault(line, len(self._lines)) for line in lines]


def _clipped(value: Any) -> Any:
    if isinstance(value, str) and (extra := len(value) - TEXT_CHARACTERS) > 0:
        half = TEXT_CHARACTERS // 2
        return (
            f"{value[:half]}\n[{extra:,} characters left out; `rollmill show` prints them]\n{value[-half:]}"
        )
    if isinstance(value, dict):
        return {key: _clipped(each) for key, each in value.items()}
    return [_clipped(each) for each in value] if isinstance(value, list) else value


@dataclass(frozen=True, kw_only=True)
class Case:
    """One count."""

    title: str
    explanation: str | None
    count: str  # with its unit
    tasks: int
    between: tuple[str, str] | None  # the trees, less their seeds, between which its tasks changed


def _case(scope: str, subject: str | None, kind: str, name: str | None, count: int, tasks: int) -> Case:
    phrase, unit = CASES[kind]
    if name and kind in ("outcome", "cut_off", "mistake", "wrong_by"):
        name = OUTCOMES.get(name, spaced(name))
    round_, _, split = scope.partition("/")
    where, between = tree_label(scope) if split else scope, None
    if subject and kind in _CHANGES:
        where, between = split.replace(".", ", "), (f"{subject}/{split}", scope)
        subject, name = round_label(subject), round_label(round_)
    return Case(
        title=f"{phrase.format(subject=subject, name=name)} ({where})",
        explanation=explain(name or "") if kind in _EXPLAINED else None,
        count=counted(count, unit),
        tasks=tasks,
        between=between,
    )
