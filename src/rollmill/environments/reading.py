"""From task files to audited tasks. Each row is read by its own environment."""

import functools
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError, UserCodeError, suggest
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.base import Environment, Setup
from rollmill.environments.blame import blaming
from rollmill.environments.loader import BUILT_IN, Environments
from rollmill.tasks.rows import Row, read_corrections, reason_to_drop, task_records
from rollmill.tasks.selection import HELDOUT_ROW, Auditor, heldout_exclusion, is_heldout_row, select_tasks


def read_questions(sources: Sequence[DataSource], environments: Environments | None = None) -> list[Task]:
    """Every task of every file, in order, before `limit`, `sample` and the audit."""
    environments = environments or Environments({}, Setup())
    _refuse_repeated_sources(sources)
    tasks = []
    occurrences: Counter[tuple[str, ...]] = Counter()
    first_use: dict[str, str] = {}
    held_out = {source.split for source in sources} - {TRAIN_SPLIT}
    for source in sources:
        readers = functools.cache(lambda name, source=source: environments[name].reader(source))
        for position, (name, row) in enumerate(task_rows(source, environments)):
            fields = readers(name)(row)
            task_id, family = fields.pop("task_id"), fields.pop("family") or source.family or name
            place = {"split": source.split, "source": str(source.path), "position": position}
            task = Task(task_id=task_id, family=family, environment=name, **place, **fields)  # type: ignore[arg-type]
            if source.split == TRAIN_SPLIT and (reason := heldout_exclusion(row, held_out)):
                task = replace(task, excluded=reason)
            if not task_id:
                task = replace(task, task_id=_derived_id(task, environments[name], occurrences))
            if task.task_id in first_use:
                raise row.record.error(f"task_id {task_id!r} is already used by {first_use[task.task_id]}.")
            first_use[task.task_id] = f"{row.record.where} (split {source.split})"
            tasks.append(task)
    return tasks


def task_rows(source: DataSource, environments: Environments) -> Iterator[tuple[str, Row]]:
    """The file's rows, each with the name of its environment."""
    named = source.environment or environments.default
    possible = [environments[name] for name in ([named] if named else BUILT_IN if source.fields else ())]
    synonyms = [names for environment in possible for names in environment.synonyms]
    for record in task_records(source, synonyms, possible[0].inputs if named and not synonyms else ()):
        row = Row(record)
        name = named or row.name("environment") or environments.name_for(row)
        if name not in environments.names and (name := name.lower()) not in environments.names:
            raise record.error(f"unknown environment {name!r}. {suggest(name, environments.names)}")
        yield name, row


def referenced_files(sources: Sequence[DataSource], environments: Environments | None = None) -> list[Path]:
    """The existing files that tasks depend on, besides the task files. Opens no database and no socket."""
    environments = environments or Environments({}, Setup())
    files: set[Path] = set()
    for source in sources:
        rows = defaultdict[str, list[Row]](list)
        for name, row in task_rows(source, environments):
            rows[name].append(row)
        for name, own in rows.items():
            files.update(environments[name].watched_files(source, own))
    return sorted(filter(os.path.isfile, files))


def audited_tasks(
    sources: Sequence[DataSource],
    questions: Sequence[Task],
    environments: Environments,
    *,
    seed: int,
    untrainable: Collection[str],
    staged: Collection[str],
    corrections: Path | None = None,
) -> list[Task]:
    """The chosen tasks in file order, ready to be sampled. `staged` names the environments in use."""
    as_read = {task.task_id: task for task in questions}
    chosen, rows = [], read_corrections(corrections, as_read) if corrections else {}
    for source in sources:
        own = [task for task in questions if (task.source, task.split) == (str(source.path), source.split)]
        audit = _auditor(source, own, environments, staged)
        # Corrections come after the choice, so that they bring no other task into a `sample`.
        selected = select_tasks(source, own, seed, audit)
        named = (
            as_read[task.task_id] for task in selected if task.task_id in rows and not is_heldout_row(task)
        )
        mended = _corrected(named, rows, environments, audit)
        chosen += [mended.get(task.task_id, task) for task in selected]
    if corrections:
        _tell_what_changed(corrections, rows, chosen)

    def annotate(name: str, tasks: Sequence[Task]) -> list[Task]:
        definition, grading = environments.definition(name), environments.setup.grading.model_dump_json()
        encoded = definition.encode() if definition else None
        every = [
            replace(task, split=HELDOUT_ROW) if is_heldout_row(task) else task
            for task in questions
            if task.environment == name
        ]
        return [
            replace(
                task,
                grading=task.grading or grading,
                definition=encoded,
                trainable=_is_trainable(task, untrainable),
            )
            for task in environments[name].annotate(tasks, every)
        ]

    return _by_environment(chosen, annotate)


def _corrected(
    tasks: Iterable[Task], rows: Mapping[str, Row], environments: Environments, audit: Auditor
) -> dict[str, Task]:
    """Those that their row changes, audited."""
    dropped, changed = [], []
    for task in tasks:
        if reason := reason_to_drop(row := rows[task.task_id]):
            dropped.append(replace(task, excluded=f"dropped: {reason}"))
        elif (mended := environments[task.environment].corrected(task, row)) != task:
            changed.append(replace(mended, flags=[*task.flags, "corrected_gold"]))
    return {task.task_id: task for task in (*dropped, *audit(changed))}


def _tell_what_changed(path: Path, rows: Mapping[str, Row], chosen: Sequence[Task]) -> None:
    """So that a misnamed column does not pass unnoticed."""
    named = [task for task in chosen if task.task_id in rows]
    dropped = sum((task.excluded or "").startswith("dropped") for task in named)
    corrected = sum("corrected_gold" in task.flags for task in named)
    unchosen = len(rows) - len(named)
    say(f"{path}: {corrected:,} corrected, {dropped:,} dropped, {unchosen:,} not among the chosen tasks.")
    if idle := len(named) - corrected - dropped:
        say(f"Warning: {idle:,} of its rows give neither a `drop` nor another target, such as a new `sql`.")


def _auditor(
    source: DataSource, questions: Sequence[Task], environments: Environments, staged: Collection[str]
) -> Auditor:
    auditors = functools.cache(lambda name: environments[name].auditor(source, questions))

    def audit(name: str, tasks: Sequence[Task]) -> list[Task]:
        if name not in staged:
            return [replace(task, excluded=f"no_stage: none has `environment: {name}`") for task in tasks]
        with blaming(environments[name], "audit", f"the tasks of {source.path}"):
            audited = list(auditors(name)(tasks))
            if [task.task_id for task in audited] != [task.task_id for task in tasks]:
                raise UserCodeError(
                    f"The audit of '{name}' must return every task, in order. To leave one out, return "
                    '`dataclasses.replace(task, excluded="kind: reason")`, so that it is listed.'
                )
        return audited

    def audit_all(tasks: Sequence[Task]) -> list[Task]:
        """No environment gets the chance to bring a held-out row back."""
        done = iter(_by_environment([task for task in tasks if not is_heldout_row(task)], audit))
        return [task if is_heldout_row(task) else next(done) for task in tasks]

    return audit_all


def _by_environment(tasks: Sequence[Task], work: Callable[[str, Sequence[Task]], list[Task]]) -> list[Task]:
    names = dict.fromkeys(task.environment for task in tasks)
    done = {name: iter(work(name, [task for task in tasks if task.environment == name])) for name in names}
    return [next(done[task.environment]) for task in tasks]


def _is_trainable(task: Task, untrainable: Collection[str]) -> bool:
    return task.split == TRAIN_SPLIT and task.excluded is None and set(untrainable).isdisjoint(task.flags)


def _refuse_repeated_sources(sources: Sequence[DataSource]) -> None:
    entries = [(source.split, source.path.resolve()) for source in sources]
    for position, (split, path) in enumerate(entries):
        if (split, path) in entries[:position]:
            raise ConfigError(f"data[{position}]: {path} is already listed for split '{split}'. Remove one.")


def _derived_id(task: Task, environment: Environment, occurrences: Counter[tuple[str, ...]]) -> str:
    """Part of every cache key, so it must never change. It holds no row number, folder or target."""
    texts = environment.identity(task)
    identity = (task.split, *(" ".join(unicodedata.normalize("NFC", text).split()) for text in texts))
    occurrences[identity] += 1
    return digest(*identity, occurrences[identity])[:16]
