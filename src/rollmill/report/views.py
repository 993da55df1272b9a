"""A task, a group and a sample, drawn for a terminal or a notebook."""

import io
import itertools
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from rollmill.core.generation import Message
from rollmill.core.soundness import ends_well, floored, misjudges
from rollmill.environments.loader import FRAGILE, explain
from rollmill.exports.advantages import advantages
from rollmill.report.stories import ShownNode, ShownSample, Story
from rollmill.report.terminal import plain_table, printable
from rollmill.report.wording import ABSENT, OUTCOMES, counted, percent, spaced

EXCERPT_CHARACTERS = 200
NOTEBOOK_COLUMNS = 110
_COLOURS = {"correct": "green", "wrong": "yellow"}
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


class View:
    """Prints as plain text, and draws itself under rich or in a notebook."""

    def __init__(self, *parts: RenderableType) -> None:
        self._parts = Group(*parts)

    def __rich__(self) -> RenderableType:
        return self._parts

    def __repr__(self) -> str:
        return self._recorded().export_text()

    def _repr_html_(self) -> str:
        frame = (
            '<pre style="font-family:Menlo,Consolas,monospace;line-height:1.25;overflow-x:auto">{code}</pre>'
        )
        return self._recorded().export_html(code_format=frame, inline_styles=True)

    def _recorded(self) -> Console:
        console = Console(record=True, file=io.StringIO(), width=NOTEBOOK_COLUMNS, force_jupyter=False)
        console.print(self._parts)
        return console


def task_list(rows: Sequence[tuple[str, float | None, str]], tree: str, total: int) -> View:
    table = plain_table("Task", "accuracy", "question", labels=3)
    table.columns[0].no_wrap = True
    for task_id, accuracy, question in rows:
        table.add_row(_text(task_id), percent(accuracy), _text(_excerpt(question)))
    note = f"{len(rows):,} of {counted(total, 'task')} in {tree}. Name one to see its rollouts."
    return View(table, Text(), Text(f"{note}\n`--tree` chooses another round or split.", "dim"))


def task_view(story: Story, *, scale: bool) -> View:
    """A lone group of episodes reads better as a table than as a tree."""
    samples = list(story.samples.values())
    if all(place.parent is None for place in story.places) and samples[0].turns is not None:
        return group_view(story, samples[0].group_id, scale=scale)
    root = Tree("", hide_root=True, guide_style="dim")
    branches: dict[str | None, Tree] = {None: root}
    for place in story.places:
        branches[place.path] = branches[place.parent].add(_branch(place, story))
    hint = Text("Add a path, such as " + story.places[-1].path.rstrip(".-") + ", to read that sample.", "dim")
    return View(*_heading(story), root, *_pairs(story, set(story.samples)), Text(), hint)


def group_view(story: Story, group_id: str, *, scale: bool) -> View:
    members = [sample for sample in story.samples.values() if sample.group_id == group_id]
    first = [member for member in members if not member.extra]
    scores = floored(
        [member.value if member.reward is None else member.reward for member in first],
        [_is_sound(story, member) for member in first],
    )
    paths, episodes = _paths(story), members[0].turns is not None
    product = "patch" if story.environment == "bash" else "answer"
    last = ["commands", product, "stopped"] if episodes else ["value", "reply"]
    table = plain_table("Path", "outcome", "reward", "advantage", *last, labels=2)
    for column in table.columns[-2 if episodes else -1 :]:
        column.justify = "left"
    for member, advantage in itertools.zip_longest(members, advantages(scores, scale=scale)):
        if member.turns is None:
            details = [_score(member.value), _excerpt(member.answer or member.text)]
        else:
            answer = _patch_size(member.answer) if product == "patch" else _excerpt(member.answer or ABSENT)
            details = [str(sum(bool(turn.action) for turn in member.turns)), answer, member.finish_reason]
        figures = _score(member.reward), "extra" if member.extra else f"{advantage:+.2f}"
        table.add_row(
            paths[member.sample_id],
            outcome_text(member.outcome, member.verdict),
            *figures,
            *map(_text, details),
        )
    title = Text.assemble((members[0].stage, "bold"), (f"  group {group_id}", "dim"))
    return View(*_heading(story), title, table, *_pairs(story, {member.sample_id for member in members}))


def _is_sound(story: Story, sample: ShownSample) -> bool:
    path = next((place.path for place in story.places if place.sample_id == sample.sample_id), "")
    above = (
        story.samples.get(each.sample_id or "") for each in story.places if path.startswith(f"{each.path}.")
    )
    drafts = [each.outcome == "correct" and not each.flags for each in above if each and each.outcome]
    is_doubted = sample.flags or misjudges(sample.verdict, drafts[-1] if drafts else None)
    return ends_well(sample.text, sample.finish_reason, sample.turns) and not is_doubted


def sample_view(story: Story, sample: ShownSample, prompt: Sequence[Message]) -> View:
    table = plain_table("#", "written by", "message", labels=3)
    table.leading = 1
    for message in prompt:
        author = "model" if message["role"] == "assistant" else "prompt"
        table.add_row("", _text(f"{author} ({message['role']})", "dim"), _text(message["content"], "dim"))
    if sample.turns is None:
        table.add_row("1", Text("model", "bold"), _text(sample.text))
    replies = 0
    for turn in sample.turns or ():
        if turn.role == "assistant":
            replies += 1
            ran = Text.assemble("\nran: ", _text(turn.action, "bold cyan")) if turn.action else Text()
            table.add_row(str(replies), Text("model", "bold"), _text(turn.content) + ran)
        else:
            table.add_row("", "environment", _text(turn.content))
    facts = f"sample {sample.sample_id}, temperature {sample.temperature:g}, "
    facts += f"finish reason: {sample.finish_reason}"
    title = Group(_scored(_paths(story)[sample.sample_id], sample), Text(facts, "dim"), Text())
    return View(*_heading(story), title, table, *_product(story, sample), *_pairs(story, {sample.sample_id}))


def _heading(story: Story) -> Iterator[RenderableType]:
    traits = [story.task_id, story.tree, story.family, story.db_id, story.difficulty, *story.flags]
    yield _text(story.question, "bold")
    yield _text(" · ".join(filter(None, traits)), "dim")
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim")
    facts.add_column(overflow="fold")
    for name, fact in (
        ("evidence", story.evidence),
        ("gold", story.gold_sql),
        *(("or", gold) for gold in story.other_golds),
        ("target", story.target_json),
        ("accuracy", percent(story.accuracy)),
    ):
        if fact:
            facts.add_row(name, _text(fact))
    yield facts
    yield Text()


def _branch(place: ShownNode, story: Story) -> RenderableType:
    if place.sample_id is None:
        return Text(f"{place.path} {place.stage} skipped", "dim")
    sample = story.samples[place.sample_id]
    patch = story.environment == "bash" and sample.outcome
    said = _patch_size(sample.answer) if patch else _excerpt(sample.answer or sample.text)
    return Group(_scored(place.path, sample), _text(said, "dim"))


def _scored(path: str, sample: ShownSample) -> Text:
    reward = "" if sample.reward is None else f"  reward {_score(sample.reward)}"
    cut = "  cut off" if sample.finish_reason in ("length", "context") else ""
    figures = f"{reward}  {'extra' if sample.extra else f'value {_score(sample.value)}'}{cut}"
    marks = "".join(f"  {spaced(kind)}" for kind in _findings(sample))
    return Text.assemble(
        (path, "bold"),
        f" {sample.stage}  ",
        outcome_text(sample.outcome, sample.verdict),
        figures,
        _text(marks, "yellow"),
    )


def _product(story: Story, sample: ShownSample) -> Iterator[RenderableType]:
    if story.environment == "bash" and sample.outcome:
        lines = (sample.answer or "").splitlines()
        yield Text(f"\nPatch: {_patch_size(sample.answer)}", "bold")
        yield Text("\n").join(_text(line, _DIFF_COLOURS.get(line[:1], "")) for line in lines)
    elif sample.answer:
        yield Text("\nSQL" if story.gold_sql else "\nAnswer", "bold")
        yield _text(sample.answer)
    if result := sample.preview or sample.feedback:
        yield Text("\nResult", "bold")
        yield _text(result)
    if sample.mistakes and story.gold_result:
        yield Text("\nGold result", "bold")
        yield _text(story.gold_result)
    for kind in _findings(sample):
        yield Text.assemble("\n", _text(f"{spaced(kind).capitalize()}. ", "bold"), explain(kind))


def _findings(sample: ShownSample) -> list[str]:
    return [*sample.mistakes, *([FRAGILE] if sample.fragile else []), *sample.flags]


def _pairs(story: Story, shown: set[str]) -> Iterator[RenderableType]:
    table, paths = plain_table("Pair set", "chosen", "rejected", "margin", labels=3), _paths(story)
    for pair in story.pairs:
        if shown & {pair.chosen_id, pair.rejected_id}:
            table.add_row(pair.pair_set, paths[pair.chosen_id], paths[pair.rejected_id], _score(pair.margin))
    if table.row_count:
        yield Padding(table, (1, 0, 0, 0), expand=False)


def _paths(story: Story) -> Mapping[str, str]:
    """Each sample's first place."""
    return {place.sample_id: place.path for place in reversed(story.places) if place.sample_id}


def outcome_text(outcome: str | None, verdict: str | None) -> Text:
    """A critique has a verdict in place of an outcome."""
    if outcome is None:
        return Text(f"says {verdict}" if verdict else "no verdict", "cyan")
    return Text(OUTCOMES[outcome], _COLOURS.get(outcome, "red"))


def _patch_size(patch: str | None) -> str:
    if not patch:
        return "none"
    added = removed = 0
    in_hunk = False
    for line in patch.split("\n"):
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        added += in_hunk and line.startswith("+")
        removed += in_hunk and line.startswith("-")
    return f"+{added} -{removed} lines"


def _score(score: float | None) -> str:
    return ABSENT if score is None else f"{score:.2f}"


def _excerpt(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= EXCERPT_CHARACTERS else words[: EXCERPT_CHARACTERS - 1] + "…"


def _text(text: str, style: str = "") -> Text:
    """Never read as markup."""
    return Text(printable(text), style)
