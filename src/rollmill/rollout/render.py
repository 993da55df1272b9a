"""Grows the tree by one level of nodes, and renders each distinct prompt once."""

import functools
import json
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, InputError, PromptError
from rollmill.core.ids import digest, number
from rollmill.core.records import Node, Prompt, repeated_group, slot
from rollmill.core.task import Task
from rollmill.environments.base import Environment, defines, offers_tools
from rollmill.environments.loader import Environments
from rollmill.environments.toolbox import shown_tools, specs_of
from rollmill.prompts.conversation import check_tool_calls
from rollmill.prompts.messages import is_plain, readable
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.templates import (
    SKIPPED,
    ConversationError,
    StageTemplate,
    ancestor_of,
    choice_variables,
    variables,
)
from rollmill.prompts.tools import Json
from rollmill.rollout.credit import CreditAssignment
from rollmill.rollout.draws import SEED_RANGE
from rollmill.rollout.shard import Shard, model_files
from rollmill.rollout.tournament import next_matches
from rollmill.rollout.tree import TaskTree
from rollmill.tasks.rows import conversation_in

SKIPPED_STEP = "-"

Branch = Callable[[TaskTree, Sequence[Node] | None], tuple[list[Node], list[Prompt]]]


@contextmanager
def _rendering(task: Task) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        fault = PromptError(str(error))
        fault.task_id = task.task_id
        raise fault from error


def renderer_for(shard: Shard, stage: Stage) -> Renderer:
    files = model_files(shard.config, shard.tree.round, stage.name)
    return Renderer(shard.config.models[stage.model], files.folder)


def brancher_for(shard: Shard, stage: Stage, renderer: Renderer, environments: Environments) -> "Brancher":
    fingerprint = model_files(shard.config, shard.tree.round, stage.name).fingerprint
    return Brancher(shard.config, stage, renderer, fingerprint, environments[stage.environment])


class Brancher:
    def __init__(
        self, config: Config, stage: Stage, renderer: Renderer, fingerprint: str, environment: Environment
    ) -> None:
        self._stage, self._renderer, self._fingerprint = stage, renderer, fingerprint
        self._verbatim = config.preset == "mats" or (stage.prompt or "").startswith("mats/")
        self._environment, self._has_tools = environment, offers_tools(environment, stage)
        self._check_calls = functools.cache(lambda: check_tool_calls(f"models.{stage.model}", renderer))
        if self._has_tools and defines(environment, "tools"):
            self._check_calls()
        self._template = StageTemplate(stage)
        self._chat_format = config.models[stage.model].chat_format
        self._above, self._seed = ancestors(config, stage), config.seed

    def branch(
        self, tree: TaskTree, parents: Sequence[Node] | None = None
    ) -> tuple[list[Node], list[Prompt]]:
        """The stage's nodes below `parents` or else the deepest level, and the distinct prompts they need."""
        with _rendering(tree.task):
            nodes, prompts = self._matches(tree) if self._stage.selects else self._children(tree, parents)
        if any(prompt.tools for prompt in prompts):  # a session's are not known sooner
            self._check_calls()
        return nodes, prompts

    def _children(self, tree: TaskTree, parents: Sequence[Node] | None) -> tuple[list[Node], list[Prompt]]:
        if parents is None and tree.levels:
            parents = list(tree.levels[-1].values())
        stage, task = self._stage, tree.task
        nodes: list[Node] = []
        prompts: dict[str, Prompt] = {}
        asked = {sample.group_id for sample in tree.samples.values() if sample.model == self._fingerprint}
        for lineage in [[]] if parents is None else map(tree.lineage, parents):
            parent, extra = (lineage[-1].path, lineage[-1].extra) if lineage else (None, False)
            node = functools.partial(Node, task_id=task.task_id, stage=stage.name, parent=parent, extra=extra)
            prefix = f"{parent}." if parent else ""
            visible = self._variables(tree, lineage)
            if not self._template.applies(visible):
                nodes.append(node(path=prefix + SKIPPED_STEP, group_id=None, sample_id=None))
                continue
            prompt = self._prompt(task, self._template.messages(visible), asked)
            if extra and any(stage.temperatures) and (prompt.group_id in asked or prompt.group_id in prompts):
                # An extra draw is evidence only if the luck below it is its own.
                own = repeated_group(prompt.group_id, parent or "")
                prompt = replace(prompt, group_id=own, repeat=1 + number(parent) % SEED_RANGE)
            prompt = prompts.setdefault(prompt.group_id, prompt)
            for index in self._indices(task, lineage):
                group = prompt.group_id
                nodes.append(node(path=f"{prefix}{index}", group_id=group, sample_id=slot(group, index)))
                if index not in prompt.indices:
                    prompt.indices.append(index)
        return nodes, list(prompts.values())

    def _matches(self, tree: TaskTree) -> tuple[list[Node], list[Prompt]]:
        """The tournament's next round, or nothing once it is over. With no match at all, a skipped node."""
        stage, task, nodes, prompts = self._stage, tree.task, list[Node](), list[Prompt]()
        node = functools.partial(Node, task_id=task.task_id, stage=stage.name, parent=None)
        for match in next_matches(tree, CreditAssignment(tree).candidates, stage.match_size, self._seed):
            visible = choice_variables(task, self._chat_format, [each.shown for each in match])
            prompt = self._prompt(task, self._template.messages(visible), ())
            shown = [each.sample_id for each in match]
            # Two matches can read alike, as under a template that shows only the votes.
            group = digest(prompt.group_id, [tree.samples[each].slot for each in shown])[:20]
            prompts.append(replace(prompt, group_id=group, indices=list(range(stage.k))))
            for index in range(stage.k):
                path = f"s{len(tree.matches) + len(nodes) + 1}"
                nodes.append(node(path=path, group_id=group, sample_id=slot(group, index), candidates=shown))
        if tree.levels and not (nodes or tree.matches):
            nodes.append(node(path="s1", group_id=None, sample_id=None))
        return nodes, prompts

    def _variables(self, tree: TaskTree, lineage: Sequence[Node]) -> dict[str, object]:
        sampled = {
            node.stage: _shown(tree, stage, node) for stage, node in zip(tree.stages, lineage, strict=False)
        }
        seen = [
            (above, ancestor_of(tree.samples[found], tree.grades[found], self._environment.answer_name))
            if (found := sampled.get(above.name))
            else (above, SKIPPED)
            for above in self._above
        ]
        return variables(tree.task, self._stage, self._chat_format, seen, verbatim=self._verbatim)

    def _prompt(self, task: Task, messages: list[Json], asked: Container[str]) -> Prompt:
        """`asked` holds the groups above that were sampled from this stage's weights."""
        tools = specs_of(shown_tools(self._environment, task)) if self._has_tools else None
        text = self._renderer.render(messages, tools)
        self._renderer.require_calls_shown(messages, tools)
        return Prompt(
            task_id=task.task_id,
            stage=self._stage.name,
            group_id=_group_id(task, self._stage, text),
            messages=list(map(readable, messages)),
            messages_json=None if is_plain(messages) else json.dumps(messages, ensure_ascii=False),
            text=text,
            indices=[],
            tools=json.dumps(tools, ensure_ascii=False) if tools else None,
            repeat=sum(_group_id(task, above, text) in asked for above in self._above) if asked else 0,
        )

    def _indices(self, task: Task, lineage: Sequence[Node]) -> Sequence[int]:
        if lineage and lineage[-1].stage == self._stage.paired_with and lineage[-1].sample_id:
            # Evaluation may draw more samples of a first stage than its partner has.
            return [lineage[-1].index % self._stage.k]
        return range(self._stage.k if lineage else task.first_draws(self._stage.k))


def _shown(tree: TaskTree, stage: Stage, node: Node) -> str | None:
    """The sample that later prompts show for a node. Nodes that show the same share their subtree."""
    if not (node.group_id and node.sample_id and stage.subtrees == "result"):
        return node.sample_id
    own = tree.grades[node.sample_id]
    for index in range(tree.samples[node.sample_id].index if own.status == "ok" and own.result_digest else 0):
        other = tree.grades.get(tree.slots.get(slot(node.group_id, index), ""))
        if other and (other.status, other.result_digest) == (own.status, own.result_digest):
            return other.sample_id
    return node.sample_id


def _group_id(task: Task, stage: Stage, text: str) -> str:
    return digest(task.task_id, stage.name, text)[:20]


def opening_stage(config: Config, task: Task) -> Stage:
    """The task's first stage or, if none takes its family, its environment's."""
    own = config.stages_for(task.environment, task.family)
    return (own or [each for each in config.stages if each.environment == task.environment])[0]


def opening_messages(
    config: Config,
    task: Task,
    template_of: Callable[[Stage], StageTemplate] | None = None,
    stage: Stage | None = None,
) -> list[Json]:
    stage = stage or opening_stage(config, task)
    template = (template_of or _template)(stage)
    with _rendering(task):
        return template.messages(_unsampled_variables(config, task, stage))


def _unsampled_variables(config: Config, task: Task, stage: Stage) -> dict[str, object]:
    chat_format = config.models[stage.model].chat_format
    if stage.selects:
        return choice_variables(task, chat_format, [])
    return variables(task, stage, chat_format, [(above, SKIPPED) for above in ancestors(config, stage)])


def check_conversations(config: Config, tasks: Sequence[Task]) -> None:
    """Refuses what no stage could send, while no model is loaded yet."""
    template_of, faults = functools.cache(StageTemplate), dict[str, str]()
    for task in (each for each in tasks if not each.excluded):
        holds_one = task.definition is not None and any(map(conversation_in, task.inputs.values()))
        for stage in config.stages_for(task.environment, task.family):
            try:
                if holds_one or stage.messages:
                    template_of(stage).messages(_unsampled_variables(config, task, stage))
            except ConversationError as error:
                place = f"{task.source}, task '{task.task_id}' (number {task.position + 1} in the file)"
                faults.setdefault(task.task_id, f"{place}: {error}")
            except ConfigError:
                pass  # it may only lack the samples above it, and else its job will name the fault
    if faults:
        first, *others = faults.values()
        raise InputError(first + f" {len(faults):,} tasks in all cannot be sent." * bool(others))


_template = functools.lru_cache(maxsize=16)(StageTemplate)
