"""Stages whose replies were made elsewhere.

The audit gives each task the keys of its replies, and the file then stands in for the stage's cache. So no
engine starts, and no copy of a reply can outlive an edit.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from rollmill.core.choices import Choice
from rollmill.core.config import Config
from rollmill.core.errors import InputError
from rollmill.core.generation import Completion
from rollmill.core.records import Prompt
from rollmill.core.task import Task
from rollmill.prompts.replies import open_thought, parse_reply
from rollmill.rollout.draws import WantedSample
from rollmill.rollout.sample_cache import Row, SampleCache
from rollmill.tasks.matching import Unused, match_replies
from rollmill.tasks.replies import ReplyRow, read_replies


def with_replies(config: Config, questions: Sequence[Task]) -> tuple[list[Task], list[Unused]]:
    """Every question takes part in the matching, so `limit` and `sample` leave no reply without its task."""
    paths = {s.model: path for s in config.stages if (path := config.models[s.model].path)}
    # Two models may read one file, with the same `fields` or with others.
    sources = {name: (path, repr(config.models[name].fields)) for name, path in paths.items()}
    readers = {source: config.models[name] for name, source in sources.items()}
    matches = {source: match_replies(read_replies(model), questions) for source, model in readers.items()}
    for (path, _), found in matches.items():
        found.report(path)

    def supplied(task: Task) -> Task:
        stages = config.stages_for(task.environment, task.family)
        source = sources.get(stages[0].model) if stages else None
        return _supplied(task, source[0], matches[source].rows.get(task.task_id, [])) if source else task

    return list(map(supplied, questions)), [each for found in matches.values() for each in found.unused]


def _supplied(task: Task, path: Path, rows: Sequence[ReplyRow]) -> Task:
    if keys := [key for row in rows for key in row.keyed()]:
        return replace(task, reply_keys=keys)
    faults = (f"failed_request: {row.where}: {each.failure}" for row in rows for each in row.replies)
    return replace(task, excluded=task.excluded or next(faults, f"no_reply: {path} has none for it"))


class ReplayedSamples(SampleCache):
    """Every row is in the user's file, so none is missing, drawn or cached."""

    def draws(self, task: Task, prompts: Sequence[Prompt]) -> list[WantedSample]:
        return [replace(draw, key=task.reply_keys[draw.index]) for draw in super().draws(task, prompts)]

    def find(self, draws: Sequence[WantedSample]) -> dict[str, Row]:
        found: dict[str, Row] = {}
        for draw in draws:
            if (reply := self._replies.get(draw.key)) is None:
                raise InputError(f"{self._model.path} has changed since this run read it. Run again.")
            text = as_sampled(reply, open_thought(draw.prompt.text))
            found[draw.key] = Completion(text=text, finish_reason=reply.finish_reason)
        return found

    @cached_property
    def _replies(self) -> dict[str, Choice]:
        return {key: reply for row in read_replies(self._model) for key, reply in row.keyed().items()}


def as_sampled(reply: Choice, opened: str) -> str:
    """As the model would have written it after a prompt that ends in `opened`."""
    opener = opened or "<think>"
    closer = f"\n{opener[0]}/{opener[1:]}\n\n"
    is_cut = reply.finish_reason == "length"
    if reply.finish_reason == "content_filter":
        return ""
    if reply.reasoning and not parse_reply(reply.content).reasoning:
        ending = "" if is_cut and not reply.content.strip() else closer + reply.content.lstrip()
        text = ("" if opened else f"{opener}\n") + reply.reasoning.strip() + ending
    elif opened and reply.content.lstrip().startswith(opened):
        return reply.content.lstrip().removeprefix(opened).lstrip()
    elif opened and not is_cut and parse_reply(reply.content, opened).unfinished:
        text = closer + reply.content  # whoever saved it left the thought out
    else:
        return reply.content
    if opened and not is_cut and parse_reply(text, opened).unfinished:
        raise InputError(
            f"The chat template opens a thought with {opened}, and a replayed reply does not close it. "
            "Give the replies as the model wrote them, or remove `model` and `chat_template`."
        )
    return text
