"""The sample of tasks that the page embeds for its browser."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rollmill.environments.explanations import FRAGILE, explain
from rollmill.report.cases import NO_TREE, Cases
from rollmill.report.duck import Connection, streaming
from rollmill.report.figures import Summary, TreeFigures
from rollmill.report.stories import read_disputes, read_prompts, read_stories, read_unsampled
from rollmill.report.wording import OUTCOMES

# The trees of a run share each of these equally.
MOST_STORIES = 600
MOST_NODES = 8_000
MOST_BYTES = 6_000_000
MOST_TOKENS = 7_000_000  # of the replies that are read whole, and then clipped
# For the tasks that never ran.
MOST_UNSAMPLED = 200
MOST_UNSAMPLED_BYTES = 500_000

TEXT_CHARACTERS = 20_000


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
        with streaming(self._connection):
            prompts = read_prompts(self._connection, self._output, tree, task_ids)
            stories = read_stories(self._connection, tree, task_ids)
        for story in stories:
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
