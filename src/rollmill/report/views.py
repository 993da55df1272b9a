"""Draws a task, a group, a sample or a task's exact exchanges, for a terminal or a notebook."""

import io
import itertools
from collections.abc import Collection, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from rollmill.core.generation import Message
from rollmill.core.soundness import advantages, floored, group_size
from rollmill.environments.loader import explain
from rollmill.report.shown import ShownNode, ShownPair, ShownSample, ShownTask, shown_sample, shown_task
from rollmill.report.terminal import plain_table, printable
from rollmill.report.wording import ABSENT, capital, counted, excerpt, percent, spaced
from rollmill.rollout.tree import TaskTree

NOTEBOOK_COLUMNS = 110
_COLOURS = {"correct": "green", "wrong": "yellow", None: "cyan"}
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
        table.add_row(_text(task_id), percent(accuracy), _text(excerpt(question)))
    note = f"{len(rows):,} of {counted(total, 'task')} in {tree}. Name one to see its rollouts."
    return View(table, Text(), Text(f"{note}\n`--tree` chooses another round or split.", "dim"))


def task_view(task: ShownTask, *, scale: bool, extra_draws: bool) -> View:
    """A lone group of episodes reads better as a table than as a tree."""
    first = next(iter(task.samples.values()))
    if all(node.parent is None for node in task.nodes) and first.turns is not None:
        return group_view(task, first.group_id, scale=scale, extra_draws=extra_draws)
    root = Tree("", hide_root=True, guide_style="dim")
    branches: dict[str | None, Tree] = {None: root}
    for node in task.nodes:
        branches[node.path] = branches[node.parent].add(_branch(task, node))
    hint = Text(f"Add a path, such as {task.nodes[-1].path.rstrip('.-')}, to read that sample.", "dim")
    return View(*_heading(task), root, *_pairs(task, task.samples), Text(), hint)


def group_view(task: ShownTask, group_id: str, *, scale: bool, extra_draws: bool) -> View:
    members = [sample for sample in task.samples.values() if sample.group_id == group_id]
    weights = _advantages(members, scale=scale, extra_draws=extra_draws)
    paths, episodes = task.paths, members[0].turns is not None
    last = ["commands", task.shown.answer_name, "stopped"] if episodes else ["value", "reply"]
    table = plain_table("Path", "outcome", "reward", "advantage", *map(printable, last), labels=2)
    for column in table.columns[-2 if episodes else -1 :]:
        column.justify = "left"
    for member in members:
        if member.turns is None:
            details = [_score(member.value), member.excerpt]
        else:
            commands = sum(bool(turn.action) for turn in member.turns)
            details = [str(commands), member.excerpt if member.answer else "none", member.finish_reason]
        figures = _score(member.reward), weights.get(member.sample_id, "extra" if member.extra else ABSENT)
        table.add_row(paths[member.sample_id], _label(member), *figures, *map(_text, details))
    title = Text.assemble((members[0].stage, "bold"), (f"  group {group_id}", "dim"))
    return View(*_heading(task), title, table, *_pairs(task, [member.sample_id for member in members]))


def _advantages(members: Sequence[ShownSample], *, scale: bool, extra_draws: bool) -> dict[str, str]:
    """By sample, of those that the export of groups counts."""
    written = [each for each in members if each.finish_reason != "content_filter"]
    rewards = [(each.value or 0.0) if each.reward is None else each.reward for each in written]
    sound = [each.is_sound for each in written]
    end = group_size(rewards, sound, sum(not each.extra for each in written), extra_draws=extra_draws)
    weights = advantages(floored(rewards[:end], sound[:end]), scale=scale)
    return {each.sample_id: f"{weight:+.2f}" for each, weight in zip(written, weights, strict=False)}


def sample_view(task: ShownTask, sample: ShownSample, prompt: Sequence[Message]) -> View:
    return View(
        *_heading(task),
        _title(task.paths[sample.sample_id], sample),
        Text(f"sample {sample.sample_id}, {sample.sampling}", "dim"),
        *(_block(f"Prompt ({each['role']})", _text(each["content"], "dim")) for each in prompt),
        *_body(task, sample),
        *_pairs(task, [sample.sample_id]),
    )


def pair_list(rows: Sequence[tuple[str, float, str]], pair_set: str, tree: str, total: int) -> View:
    table = plain_table("Pair", "margin", "question", labels=3)
    table.columns[0].no_wrap = True
    for pair_id, margin, question in rows:
        table.add_row(pair_id, _score(margin), _text(excerpt(question)))
    note = f"{len(rows):,} of {counted(total, 'pair')} of '{pair_set}' in {tree}. Name one to read it."
    return View(table, Text(), Text(f"{note}\n`rollmill sql` has them all, in the table `pairs`.", "dim"))


def pair_view(task: ShownTask, pair: ShownPair, prompt: Sequence[Message]) -> View:
    def side(name: str, sample_id: str) -> Iterator[RenderableType]:
        yield from (Text(), Rule(name, characters="-", align="left"))
        yield _title(task.paths[sample_id], task.samples[sample_id])
        yield from _body(task, task.samples[sample_id])

    return View(
        *_heading(task),
        Text.assemble((pair.pair_id, "bold"), f" of '{pair.pair_set}', margin {_score(pair.margin)}"),
        *(_block(f"Prompt ({each['role']})", _text(each["content"], "dim")) for each in prompt),
        *side("Chosen", pair.chosen_id),
        *side("Rejected", pair.rejected_id),
    )


def exchanges_view(trees: Sequence[TaskTree], most_prompts: int | None) -> View:
    """The exact prompts, with the replies that exist so far. `most_prompts` is for each task and stage."""
    return View(*(part for tree in trees for part in _exchanges(tree, most_prompts)))


def _exchanges(tree: TaskTree, most_prompts: int | None) -> Iterator[RenderableType]:
    from rollmill.rollout.dry_run import is_placeholder  # it brings the engines, which `show` does without

    task = shown_task(tree.task)
    yield Rule(_text(f"Task {task.task_id}", "bold"), characters="=", align="left")
    yield from _heading(task)
    for stage in (*tree.stages, *filter(None, [tree.selector])):
        prompts = [prompt for prompt in tree.prompts.values() if prompt.stage == stage.name]
        samples = tree.samples_of(stage.name)
        drawn = list(itertools.filterfalse(is_placeholder, samples))
        if not prompts:
            yield Text(f"{stage.name} has nothing to ask.\n", "dim")
        for number, prompt in enumerate(prompts[:most_prompts], 1):
            yield Rule(Text(f"{stage.name}, prompt {number} of {len(prompts)}"), characters="-", align="left")
            yield from (_text(prompt.text, "dim"), Text())
            for sample in (each for each in drawn if each.group_id == prompt.group_id):
                shown = shown_sample(sample, tree.grades[sample.sample_id])
                yield from (_title(f"Reply {sample.index + 1} of", shown), *_body(task, shown), Text())
        if missing := len(samples) - len(drawn):
            yield Text(f"{stage.name} has yet to draw {counted(missing, 'sample')} for this task.", "yellow")
            return  # the prompts below would quote placeholders


def _heading(task: ShownTask) -> Iterator[RenderableType]:
    traits = [task.task_id, task.tree, task.family, task.shown.subject, task.difficulty, *task.flags]
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim")
    facts.add_column(overflow="fold")
    for name, fact in (
        ("evidence", task.shown.hint),
        *(("or" if position else "gold", gold) for position, gold in enumerate(task.shown.golds)),
        ("target", task.target),
        ("accuracy", task.tree and percent(task.accuracy)),
    ):
        if fact:
            facts.add_row(name, _text(fact))
    yield from (_text(task.question, "bold"), _text(" · ".join(filter(None, traits)), "dim"), facts, Text())


def _branch(task: ShownTask, node: ShownNode) -> RenderableType:
    if node.sample_id is None:
        return Text(f"{node.path} {node.stage} skipped", "dim")
    sample = task.samples[node.sample_id]
    return Group(_title(node.path, sample), _text(sample.excerpt, "dim"))


def _title(name: str, sample: ShownSample) -> Text:
    findings = (_text(spaced(kind), "yellow") for kind in sample.findings)
    facts = Text(", ").join([_label(sample), *map(Text, sample.figures), *findings])
    return Text.assemble((name, "bold"), f" {sample.stage}: ", facts)


def _body(task: ShownTask, sample: ShownSample) -> Iterator[RenderableType]:
    """What was said, and what came of it."""
    if sample.turns is None:
        yield _block("Model", _text(sample.text))
    replies = itertools.count(1)
    for turn in sample.turns or ():
        ran = Text.assemble("\nran: ", _text(turn.action, "bold cyan")) if turn.action else Text()
        author = f"Model, turn {next(replies)}" if turn.role == "assistant" else "Environment"
        marked = f"{author}: {spaced(turn.mistake)}" if turn.mistake else author
        yield _block(marked, _text(turn.content) + ran)
    if sample.answer and sample.is_diff:
        lines = (_text(line, _DIFF_COLOURS.get(line[:1], "")) for line in sample.answer.splitlines())
        yield _block(f"{capital(task.shown.answer_name)}: {sample.excerpt}", Text("\n").join(lines))
    elif sample.answer and sample.answer.strip() != sample.text.strip():
        yield _block(capital(task.shown.answer_name), _text(sample.answer))
    if sample.result:
        yield _block("Result", _text(sample.result))
    yield from (_block("Judge", _text(reply)) for reply in sample.judge_replies)
    if sample.mistakes and task.shown.gold_result:
        yield _block("Gold result", _text(task.shown.gold_result))
    for kind in sample.findings:
        yield Text.assemble("\n", _text(f"{capital(spaced(kind))}. ", "bold"), explain(kind))


def _pairs(task: ShownTask, sample_ids: Collection[str]) -> Iterator[RenderableType]:
    table, paths = plain_table("Pair set", "chosen", "rejected", "id", "margin", labels=4), task.paths
    for pair in task.pairs:
        if pair.chosen_id in sample_ids or pair.rejected_id in sample_ids:
            sides = paths[pair.chosen_id], paths[pair.rejected_id]
            table.add_row(pair.pair_set, *sides, pair.pair_id, _score(pair.margin))
    if table.row_count:
        yield Padding(table, (1, 0, 0, 0), expand=False)


def _block(title: str, content: Text) -> Text:
    return Text.assemble("\n", _text(title, "bold"), "\n", content)


def _label(sample: ShownSample) -> Text:
    return Text(sample.label, _COLOURS.get(sample.outcome, "red"))


def _score(score: float | None) -> str:
    return ABSENT if score is None else f"{score:.2f}"


def _text(text: str, style: str = "") -> Text:
    """Never read as markup."""
    return Text(printable(text), style)
