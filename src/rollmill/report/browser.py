"""The sample of tasks that the page embeds for its browser."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rollmill.report.duck import Connection, literal
from rollmill.report.figures import Summary, TreeFigures
from rollmill.report.stories import read_prompts, read_stories
from rollmill.report.wording import OUTCOMES

# The trees of a run share each of these equally.
MOST_STORIES = 600
MOST_NODES = 8_000
MOST_BYTES = 6_000_000
TEXT_CHARACTERS = 20_000


@dataclass
class Embedded:
    """Prompts repeat their schema, so each is a list of places in `lines`."""

    stories: list[dict[str, Any]] = field(default_factory=list)
    lines: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of stories, by tree

    def as_script(self) -> str:
        """JSON in which no text can end the script element that holds it."""
        data = {"stories": self.stories, "lines": list(self.lines), "outcomes": OUTCOMES}
        return msgspec.json.encode(data).decode().replace("<", "\\u003c")

    def add_tree(self, connection: Connection, output: Path, tree: TreeFigures, trees: int) -> None:
        assert tree.scores
        nodes_each = sum(stage.nodes for stage in tree.stages) / tree.scores.tasks
        wanted = max(1, int(min(MOST_STORIES, MOST_NODES / nodes_each) / trees))
        # The order ignores the outcome, and is the same in every round.
        rows = connection.execute(
            f"SELECT task_id FROM scores WHERE is_final AND tree = {literal(tree.tree)} "
            f"ORDER BY md5(task_id) LIMIT {wanted}"
        ).fetchall()
        task_ids = [task_id for (task_id,) in rows]
        prompts, room = read_prompts(connection, output, tree.tree, task_ids), MOST_BYTES // trees
        for count, story in enumerate(read_stories(connection, tree.tree, task_ids), 1):
            self.counts[tree.tree] = count
            entry = _clipped(msgspec.to_builtins(story)) | {"prompts": {}}
            for group_id in dict.fromkeys(sample.group_id for sample in story.samples.values()):
                entry["prompts"][group_id] = messages = []
                for message in prompts.get(group_id, ()):
                    lines = _clipped(message["content"]).split("\n")
                    room -= sum(len(line) for line in set(lines) if line not in self.lines)
                    places = [self.lines.setdefault(line, len(self.lines)) for line in lines]
                    messages.append({"role": message["role"], "lines": places})
            self.stories.append(entry)
            room -= len(msgspec.json.encode(entry))
            if room <= 0:
                return


def embed(connection: Connection, output: Path, summary: Summary) -> Embedded:
    embedded, ran = Embedded(), [tree for tree in summary.trees if tree.scores]
    for tree in ran:
        embedded.add_tree(connection, output, tree, len(ran))
    return embedded


def _clipped(value: Any) -> Any:
    if isinstance(value, str) and (extra := len(value) - TEXT_CHARACTERS) > 0:
        half = TEXT_CHARACTERS // 2
        return (
            f"{value[:half]}\n[{extra:,} characters left out; `rollmill show` prints them]\n{value[-half:]}"
        )
    if isinstance(value, dict):
        return {key: _clipped(each) for key, each in value.items()}
    return [_clipped(each) for each in value] if isinstance(value, list) else value
