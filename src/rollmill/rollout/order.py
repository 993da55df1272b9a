"""Brings together the tasks whose prompts start alike, so that an engine computes what they share once."""

import functools
import os
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.errors import PromptError
from rollmill.core.ids import number
from rollmill.core.task import Task
from rollmill.prompts.templates import StageTemplate
from rollmill.rollout.render import opening_messages

BLOCK_BYTES, CHECKSUM_BYTES = 64, 4
# Less than this, such as a question's first words, is not worth leaving the file's order for.
LEAST_SHARED_BLOCKS = 4


def with_places(config: Config, tasks: Sequence[Task]) -> Iterator[Task]:
    """The same tasks in the same order. Each runnable one is told when to be sampled, and in which shard."""
    template_of = functools.cache(StageTemplate)
    outlines = {
        at: _outline(_opening(config, task, template_of))
        for at, task in enumerate(tasks)
        if not task.excluded
    }
    order = {at: rank for rank, at in enumerate(_grouped(outlines, list(outlines), lambda at: at))}
    # Each route is shared out by itself, as an agent's task may cost a hundred questions.
    routes = defaultdict[tuple[str, ...], list[int]](list)
    for at in outlines:
        stages = config.stages_for(tasks[at].environment, tasks[at].family)
        routes[tasks[at].split, *(stage.name for stage in stages)].append(at)
    # Groups are shuffled, or a file sorted by difficulty would give one shard all that is hard.
    shares = {
        at: (rank + 0.5) / len(route)
        for route in routes.values()
        for rank, at in enumerate(_grouped(outlines, route, lambda at: number(tasks[at].task_id)))
    }
    return (
        replace(task, sampling_order=order.get(at), shard_place=shares.get(at))
        for at, task in enumerate(tasks)
    )


def _opening(config: Config, task: Task, template_of: Callable[[Stage], StageTemplate]) -> str:
    with suppress(PromptError):  # the job that samples the task will name its fault
        if config.stages_for(task.environment, task.family):
            return "".join(message["content"] for message in opening_messages(config, task, template_of))
    return ""


def _outline(text: str) -> bytes:
    """A checksum for each block. It starts alike where the texts do, and takes a sixteenth of the memory."""
    data = text.encode(errors="replace")
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return array("I", map(zlib.crc32, blocks)).tobytes()


def _grouped(outlines: dict[int, bytes], members: list[int], key: Callable[[int], int]) -> Iterator[int]:
    """Sorted by `key`, except that those which start alike follow the first of them, at every depth."""
    pending, width = [sorted(members, key=key)], LEAST_SHARED_BLOCKS * CHECKSUM_BYTES
    while pending:
        group, parts = pending.pop(), defaultdict[bytes | int, list[int]](list)
        if len(group) < 3:
            yield from group
            continue
        alike = os.path.commonprefix([outlines[at] for at in group])  # noqa: RUF071
        common = len(alike) - len(alike) % CHECKSUM_BYTES
        for at in group:
            following = outlines[at][common : common + width]
            parts[following if len(following) == width else at].append(at)
        pending += reversed(parts.values())
