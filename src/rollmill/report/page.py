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
from rollmill.environments.loader import FRAGILE, explain
from rollmill.report import wording
from rollmill.report.catalog import Connection, literal, open_catalog, records
from rollmill.report.figures import StageFigures, Summary, TreeFigures, read_summary
from rollmill.report.stories import read_disputes, read_prompts, read_stories, read_unsampled
from rollmill.report.wording import CASES, OUTCOMES, counted, spaced, tree_label
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout

_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
MOST_STEPS = 5
# The trees of a run share each of these equally.
MOST_STORIES = 600
MOST_NODES = 8_000
MOST_BYTES = 6_000_000
MOST_TOKENS = 7_000_000  # of the replies that are read whole, and then clipped
# For the tasks that never ran.
MOST_UNSAMPLED = 200
MOST_UNSAMPLED_BYTES = 500_000
TEXT_CHARACTERS = 20_000
NO_TREE = ""  # stands for the tree of a task that never ran
_EXPLAINED = ("excluded", "flagged", "doubted", "wrong_by", "probed")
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
            for total in (totals["stage"][stage.stage], totals["round"][wording.round_label(tree.round)]):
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
    templates.filters["spaced"] = wording.spaced
    templates.filters["number"] = "{:,}".format
    templates.globals |= {"axis_over": axis_over, "OUTCOMES": wording.OUTCOMES, "FINDINGS": wording.FINDINGS}
    templates.globals["explain"] = explain
    return templates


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
    """Prompts repeat their schema, so each is a list of places in `lines`."""

    def __init__(self, connection: Connection, output: Path, summary: Summary) -> None:
        self._connection, self._output, self._cases = connection, output, Cases(connection)
        self._stories: list[dict[str, Any]] = []
        self._lines: dict[str, int] = {}
        self._bytes = 0
        self.counts: Counter[str] = Counter()  # of stories, by tree
        self.cases = self._cases.described()
        ran = [tree for tree in summary.trees if tree.scores]
        for tree in ran:
            task_ids = self._cases.telling_tasks(tree.tree, _wanted(tree, len(ran)))
            self._add(tree.tree, task_ids, self._told(tree.tree, task_ids), MOST_BYTES // len(ran))
        if task_ids := self._cases.telling_tasks(NO_TREE, MOST_UNSAMPLED):
            blank = dict[str, Any](tree=NO_TREE, accuracy=None, places=[], samples={}, pairs=[])
            entries = (_clipped(task) | blank for task in read_unsampled(connection, task_ids))
            self._add(NO_TREE, task_ids, entries, MOST_UNSAMPLED_BYTES)

    @property
    def task_trees(self) -> int:
        return self.counts.total() - self.counts[NO_TREE]

    def as_script(self) -> str:
        """JSON in which no text can end the script element that holds it."""
        kinds = {kind for story in self._stories for kind in _findings(story)}
        data = {
            "stories": self._stories,
            "lines": list(self._lines),
            "cases": self.cases,
            "outcomes": OUTCOMES,
            "explanations": [(kind, explain(kind)) for kind in sorted(kinds)],
        }
        return msgspec.json.encode(data).decode().replace("<", "\\u003c")

    def _add(self, tree: str, task_ids: Sequence[str], entries: Iterator[dict[str, Any]], room: int) -> None:
        marks, end = self._cases.marks(tree, task_ids), self._bytes + room
        for entry in entries:
            self._stories.append(entry | {"cases": marks[entry["task_id"]]})
            self.counts[tree] += 1
            self._bytes += len(msgspec.json.encode(self._stories[-1]))
            if self._bytes >= end:
                return

    def _told(self, tree: str, task_ids: Sequence[str]) -> Iterator[dict[str, Any]]:
        disputes = read_disputes(self._connection, tree, task_ids)
        prompts = read_prompts(self._connection, self._output, tree, task_ids)
        for story in read_stories(self._connection, tree, task_ids):
            own = {
                group_id: [
                    {"role": message["role"], "lines": self._places(message["content"])}
                    for message in prompts.get(group_id, ())
                ]
                for group_id in dict.fromkeys(sample.group_id for sample in story.samples.values())
            }
            yield _clipped(msgspec.to_builtins(story)) | {
                "prompts": own,
                "dispute": disputes.get(story.task_id),
            }

    def _places(self, text: str) -> list[int]:
        lines = _clipped(text).split("\n")
        self._bytes += sum(len(line) for line in set(lines) if line not in self._lines)
        return [self._lines.setdefault(line, len(self._lines)) for line in lines]


def _wanted(tree: TreeFigures, trees: int) -> int:
    assert tree.scores
    nodes_each = sum(stage.nodes for stage in tree.stages) / tree.scores.tasks
    tokens_each = max(sum(stage.completion_tokens for stage in tree.stages), 1) / tree.scores.tasks
    return max(1, int(min(MOST_STORIES, MOST_NODES / nodes_each, MOST_TOKENS / tokens_each) / trees))


def _findings(story: dict[str, Any]) -> Iterator[str]:
    if excluded := story.get("excluded"):
        yield excluded.partition(":")[0]
    for flagged in (story, *story["samples"].values()):
        yield from flagged["flags"]
    for sample in story["samples"].values():
        yield from sample["mistakes"]
        if sample["fragile"]:
            yield FRAGILE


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
