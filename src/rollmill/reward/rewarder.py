"""The reward as TRL's GRPOTrainer calls it, on the tasks of a finished `prepare`."""

import atexit
import functools
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config.environments import Grading, stored_grading
from rollmill.core.errors import InputError, suggest
from rollmill.core.resources import usable_cores
from rollmill.core.soundness import ends_well, floor
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.asking import Models
from rollmill.environments.base import Outcome, Setup
from rollmill.environments.code_copy import located
from rollmill.environments.graders import Grader, Submission
from rollmill.environments.loader import Definition, Places, typed, with_databases
from rollmill.prompts.replies import Reply, open_thought, parse_reply
from rollmill.prompts.tools import TEMPLATE_KWARGS
from rollmill.store.layout import Layout

Completion = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_CHAT_MARKUP = re.compile(r"<[|\uff5c]|</think>|\[/INST\]|_of_turn>")
MAX_DEFAULT_JOBS = 8

Settings = tuple[str, str | None, str | None]  # a task's environment, its definition and its grading

# Keyed by process id: a forked child starts its own workers and never touches its parent's pipes or locks.
_graders: dict[tuple[int, Settings, int | None], Grader] = {}
_open: list[tuple[int, ExitStack]] = []


def load_tasks(
    output: str | PathLike[str], split: str = TRAIN_SPLIT, databases: Places | None = None
) -> list[Task]:
    """The split's tasks that can run, flagged ones included. Each carries the run's grading settings.

    `databases` says where they are now: a folder, a file or a URL as in the config, or a list of those.
    """
    from rollmill.store.tables import read_rows

    folder = Path(output).expanduser()
    path, locate = Layout(folder).tasks, functools.cache(located)
    splits, runnable = set(), []
    for task in read_rows(path, Task):
        splits.add(task.split)
        if task.split == split and not task.excluded:
            definition = task.definition and locate(task.definition, task.environment, folder)
            runnable.append(typed(replace(task, definition=definition)))
    if split not in splits:
        raise InputError(f"{path} has no split '{split}'. {suggest(split, splits)}")
    return with_databases(runnable, databases, compares=True)


class TaskRewarder:
    """Scores completions as the workflow does. It can be pickled, forked and called from any thread.

    One that is cut off or flagged earns nothing, and no more than any other of its task in the call.
    Each task is graded under the settings of the run that it came from, unless `grading` replaces them.
    `jobs` is the number of answers graded at once: by default one a core, up to 8.
    """

    def __init__(
        self, tasks: Iterable[Task], *, grading: Mapping[str, Any] | None = None, jobs: int | None = None
    ) -> None:
        self.__name__ = "execution_reward"  # trainers log a reward under its function's name
        self._jobs = jobs
        self._tasks: dict[str, Task] = {}
        for task in tasks:
            graded = task.for_grading()  # small to pickle
            if grading:
                own = stored_grading(task.grading)
                settings = Grading.model_validate(own.model_dump() | dict(grading)).following(own.rule)
                graded = replace(graded, grading=settings.model_dump_json())
            known = self._tasks.setdefault(task.task_id, graded)
            if _graded_by(known) != _graded_by(graded):
                raise InputError(f"Two tasks have the id '{task.task_id}' but are graded differently.")

    def __call__(
        self,
        prompts: object = None,
        completions: Sequence[Completion] | None = None,
        task_id: Sequence[str] | None = None,
        **other_columns: object,
    ) -> list[float]:
        if completions is None or task_id is None or isinstance(completions, str) or isinstance(task_id, str):
            raise InputError(
                "The reward needs the lists `completions` and `task_id`. Keep the data set's task_id column "
                "(in TRL, leave remove_unused_columns off)."
            )
        if len(completions) != len(task_id):
            raise InputError(f"The reward got {len(completions)} completions but {len(task_id)} task ids.")
        _require_template_kwargs(other_columns)
        if any(_column(other_columns, "online_only", len(task_id))):
            raise InputError(
                "These prompts are of a critique, a selector or an episode, which one reply cannot score. "
                "Train it with `method: grpo` or `rollmill.Online`."
            )
        tasks = [self._task(str(one)) for one in task_id]
        asked = prompts if isinstance(prompts, list) and len(prompts) == len(tasks) else [None] * len(tasks)
        marks = _column(other_columns, "open_thought", len(tasks))  # of a later stage's prompts
        replies = [
            _reply(completion, _open_thought(prompt, task) if mark is None else str(mark))
            for task, prompt, mark, completion in zip(tasks, asked, marks, completions, strict=True)
        ]
        reasons = finish_reasons(len(tasks), other_columns)
        revising = _column(other_columns, "revises", len(tasks))
        outcomes = grade_replies(
            [
                Submission(task, reply.content, revises=bool(revises))
                for task, reply, revises in zip(tasks, replies, revising, strict=True)
            ],
            self._jobs,
        )
        groups = defaultdict[str, list[float]](list)
        for task, outcome in zip(tasks, outcomes, strict=True):
            groups[task.task_id].append(outcome.reward)
        return [
            outcome.reward
            if ends_well(reply.content, reason) and not (reply.unfinished or outcome.flags)
            else floor(groups[task.task_id])
            for task, reply, reason, outcome in zip(tasks, replies, reasons, outcomes, strict=True)
        ]

    def _task(self, task_id: str) -> Task:
        if (task := self._tasks.get(task_id)) is None:
            raise InputError(
                f"Unknown task '{task_id}': it is not among this reward's {len(self._tasks):,} tasks. "
                "Load the tasks from the run and split that the prompts came from."
            )
        if task.excluded:
            raise InputError(f"Task '{task_id}' cannot be graded ({task.excluded}).")
        return task


def _column(columns: Mapping[str, Any], name: str, count: int) -> Sequence[object]:
    given = columns.get(name)
    return given if isinstance(given, list | tuple) else [given] * count


def _graded_by(task: Task) -> tuple[object, ...]:
    return task.content_digest or task.metadata_json, task.target, task.definition, task.grading


def _open_thought(prompt: object, task: Task) -> str:
    """A rendered prompt shows it. Of any other, only the run that made the task knows."""
    if not isinstance(prompt, str):
        return task.open_thought
    return open_thought(prompt) or ("" if _CHAT_MARKUP.search(prompt[-100:]) else task.open_thought)


def _reply(completion: Completion, opened_by: str) -> Reply:
    """A string, or the assistant's last message."""
    if isinstance(completion, str):
        return parse_reply(completion, opened_by)
    messages = [completion] if isinstance(completion, Mapping) else completion
    if not isinstance(messages, Iterable) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError(f"A completion must be text or a list of messages, not {completion!r:.80}.")
    last = next((each for each in reversed(messages) if each.get("role", "assistant") == "assistant"), {})
    content = last.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    is_split = any(last.get(key) is not None for key in ("reasoning_content", "reasoning", "thinking"))
    return parse_reply(text, "" if is_split else opened_by)


def _trl_trainer(columns: Mapping[str, Any]) -> Any:
    """TRL passes none of its settings, but it passes a method of the trainer that has them all."""
    return getattr(columns.get("log_metric"), "__self__", None)


def _require_template_kwargs(columns: Mapping[str, Any]) -> None:
    """GRPOTrainer ignores the column. Its prompts could then open a thought, unknown to the tasks."""
    if (in_use := getattr(_trl_trainer(columns), TEMPLATE_KWARGS, None)) is None:
        return
    for given in columns.get(TEMPLATE_KWARGS) or ():
        wanted = {name: value for name, value in (given or {}).items() if value is not None}
        if not wanted.items() <= in_use.items():
            raise InputError(
                f"These prompts were made for other arguments of the chat template. "
                f"Set GRPOConfig({TEMPLATE_KWARGS}={wanted})."
            )


def finish_reasons(count: int, columns: Mapping[str, Any]) -> list[str]:
    """The caller's own `finish_reason`s or, under TRL, those that its token ids show."""
    if (given := columns.get("finish_reason")) is not None:
        if isinstance(given, str) or len(given) != count:
            raise InputError(
                f"`finish_reason` must be a list with one reason for each of {count} completions."
            )
        return [reason or "stop" for reason in given]
    if (trainer := _trl_trainer(columns)) is None:
        return ["stop"] * count
    limit, stops = trainer.max_completion_length or 0, getattr(trainer, "eos_token_ids", ())
    # A shorter reply without a stop token was ended by a stop string.
    return [
        "length" if ids and len(ids) >= limit and ids[-1] not in stops else "stop"
        for ids in columns["completion_ids"]
    ]


def grade_replies(replies: Sequence[Submission], jobs: int | None = None) -> list[Outcome]:
    """Grades replies without reasoning. A zero is always the reply's fault: anything else raises."""
    by_settings = defaultdict[Settings, list[int]](list)
    for position, (task, *_) in enumerate(replies):
        by_settings[task.environment, task.definition, task.grading].append(position)
    outcomes: dict[int, Outcome] = {}
    for settings, positions in by_settings.items():
        graded = _grader(settings, jobs)([replies[position] for position in positions])
        outcomes |= {position: outcome for position, (_, outcome) in zip(positions, graded, strict=True)}
    return [outcomes[position] for position in range(len(replies))]


def _grader(settings: Settings, jobs: int | None) -> Grader:
    key, (name, definition, grading) = (os.getpid(), settings, jobs), settings
    if key not in _graders:
        setup = Setup(
            # No model sees these previews, so the cheap kind will do.
            grading=Grading.model_validate_json(grading or "{}").model_copy(update={"preview": "table"}),
            jobs=jobs or min(usable_cores(), MAX_DEFAULT_JOBS),
            names_mistakes=False,
            for_reward=True,
        )
        defined = msgspec.json.decode(definition, type=Definition).revealed(name) if definition else None
        with ExitStack() as stack:
            judges = stack.enter_context(_judges(defined)) if defined and defined.models else None
            grader = stack.enter_context(closing(Grader(name, defined, setup, judges)))
            if _graders.setdefault(key, grader) is grader:
                _open.append((os.getpid(), stack.pop_all()))
    return _graders[key]


@contextmanager
def _judges(definition: Definition) -> Iterator[Models]:
    """They count towards the run's `max_cost` and quota where its results are at hand."""
    from rollmill.core.config.models import Model
    from rollmill.engines.fetching import fetch_model
    from rollmill.engines.pool import EnginePool
    from rollmill.engines.protocol import Storage
    from rollmill.rollout.ask import Asker

    models = {}
    for name, settings in definition.models.items():
        if settings["engine"] != "server":
            raise InputError(
                f"The reward asks models.{name}, whose engine is `{settings['engine']}`, and a reward "
                "loads no weights. Serve that model, give it `engine: server`, and run the workflow again."
            )
        paths = {key: Path(definition.folder, settings.get(key, "")) for key in ("model", "chat_template")}
        found = {key: str(path) for key, path in paths.items() if key in settings and path.exists()}
        models[name] = Model.model_validate(settings | found)
    with tempfile.TemporaryDirectory(prefix="rollmill-") as folder:
        scratch, spending = Path(folder), Path(definition.spending)
        pool = EnginePool(1, Storage(scratch, spending if os.access(spending.parent, os.W_OK) else scratch))
        asker = Asker(models, lambda name: fetch_model(models[name], scratch), None, definition.seed)
        with asker.using(pool, dict.fromkeys(models, scratch / "log")).in_background():
            yield asker


@atexit.register
def _stop_workers() -> None:
    for owner, stack in _open:
        if owner == os.getpid():
            stack.close()
