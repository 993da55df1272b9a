"""From task files to audited tasks. Each row is read by its own environment."""

import functools
import inspect
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, fields, make_dataclass, replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import msgspec

from rollmill.core.config.data import DataSource
from rollmill.core.config.environments import BUILT_IN
from rollmill.core.errors import ConfigError, UserCodeError, suggest
from rollmill.core.ids import digest
from rollmill.core.names import column_key
from rollmill.core.progress import say
from rollmill.core.task import TRAIN_SPLIT, Shown, Task, TypedTask
from rollmill.environments.base import Environment, Setup, TaskRow
from rollmill.environments.loader import Environments, task_type, typed
from rollmill.environments.user_code import blaming
from rollmill.tasks.corrections import dropped_pairs, read_corrections, reason_to_drop
from rollmill.tasks.rows import (
    Row,
    is_blank,
    suggesting_fields,
    task_records,
    typed_like,
)
from rollmill.tasks.selection import HELDOUT_ROW, Auditor, heldout_exclusion, is_heldout_row, select_tasks

_LABELS = {"task_id", "instance_id", "family", "difficulty", "split", "environment"}
_USUAL = {"answer", "target", "label", "gold", "solution", "expected", "reference", "ground_truth"}
_SCORING = ("score", "score_batch", "grade", "session")
_NO_NUMBER = ("NaN", "nan", "#N/A")  # as a CSV holds it


def read_questions(sources: Sequence[DataSource], environments: Environments | None = None) -> list[Task]:
    """Every task of every file, in order, before `limit`, `sample` and the audit."""
    environments = environments or Environments({}, Setup())
    _refuse_repeated_sources(sources)
    tasks = []
    occurrences: Counter[tuple[str, ...]] = Counter()
    first_use: dict[str, str] = {}
    held_out = {source.split for source in sources} - {TRAIN_SPLIT}
    for source in sources:
        for position, (name, row) in enumerate(task_rows(source, environments)):
            task = _read(environments[name], TaskRow(row, source))
            refusal = heldout_exclusion(row, held_out) if source.split == TRAIN_SPLIT else None
            task = replace(
                task,
                task_id=task.task_id
                or _derived_id(source.split, environments[name].identity(task), occurrences),
                split=source.split,
                family=task.family or source.family or name,
                environment=name,
                source=str(source.path),
                position=position,
                excluded=refusal or task.excluded,
            )
            if task.task_id in first_use:
                raise row.record.error(
                    f"task_id {task.task_id!r} is already used by {first_use[task.task_id]}."
                )
            first_use[task.task_id] = f"{row.record.where} (split {source.split})"
            tasks.append(task)
    return tasks


def _read(environment: Environment, row: TaskRow) -> Task:
    with blaming(environment, "read", row.cells.record.where):
        if isinstance(read := environment.read(row), Task):
            return read
        cells = Row(replace(row.cells.record, fields=dict(read)))
    with suggesting_fields(cells, [(name,) for name in environment.inputs]):
        return Task(**cells.parted(environment.inputs))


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


def references(
    sources: Sequence[DataSource], environments: Environments | None = None
) -> tuple[list[Path], list[object]]:
    """The existing files that tasks depend on besides the task files, and the state of what is no file."""
    environments = environments or Environments({}, Setup())
    files, states = set[Path](), list[object]()
    for source in sources:
        rows = defaultdict[str, list[TaskRow]](list)
        for name, row in task_rows(source, environments):
            rows[name].append(TaskRow(row, source))
        for name, own in rows.items():
            files.update(environments[name].watched_files(own))
            states.append(environments[name].watched_state(own))
    return sorted(filter(os.path.isfile, files)), [state for state in states if state is not None]


def by_file(sources: Sequence[DataSource], tasks: Iterable[Task]) -> list[tuple[DataSource, list[Task]]]:
    found = defaultdict[tuple[str, str], list[Task]](list)
    for task in tasks:
        found[task.source, task.split].append(task)
    return [(source, found[str(source.path), source.split]) for source in sources]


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
    questions = list(map(typed, questions))
    files = by_file(sources, questions)
    as_read = {task.task_id: task for task in questions}
    chosen, rows = [], read_corrections(corrections, as_read) if corrections else {}
    for name in {task.environment for task in questions}:
        environments[name].setup = replace(environments[name].setup, files=files)
    for source, own in files:
        audit = _auditor(source, own, environments, staged)
        # Corrections come after the choice, so that they bring no other task into a `sample`.
        selected = select_tasks(source, own, seed, audit)
        named = (
            as_read[task.task_id] for task in selected if task.task_id in rows and not is_heldout_row(task)
        )
        mended = _corrected(named, rows, environments, audit, own)
        chosen += [mended.get(task.task_id, task) for task in selected]
    if corrections:
        _tell_what_changed(corrections, rows, chosen)
    return _by_environment(
        chosen, lambda name, tasks: _completed(environments, name, tasks, questions, set(untrainable))
    )


@functools.cache
def stored_task_type() -> type:
    """A row of a table of tasks. For users' queries, each field of a built-in view has a column as well."""
    own = {
        each.name: (each.name, each.type, field(default=each.default, default_factory=each.default_factory))
        for name in BUILT_IN
        for each in fields(task_type(name))
        if each.name not in Task.__dataclass_fields__
    }
    columns: list[Any] = [*own.values(), ("gold_result", str | None)]
    return make_dataclass("StoredTask", columns, bases=(Task,), frozen=True, slots=True, kw_only=True)


def write_task_table(path: Path, tasks: Iterable[Task]) -> None:
    kind = stored_task_type()
    rows = (
        kind(**{f.name: getattr(task, f.name) for f in fields(task)}, gold_result=task.shown.gold_result)
        for task in map(typed, tasks)
    )
    from rollmill.store.tables import write_rows  # each start of Snakemake would import pyarrow

    write_rows(path, kind, rows)


def _completed(
    environments: Environments, name: str, chosen: Sequence[Task], read: Sequence[Task], untrainable: set[str]
) -> list[Task]:
    """One environment's tasks, compared with all that were `read`, and ready for the reward and report."""
    environment, definition = environments[name], environments.definition(name)
    encoded, grading = (
        definition.encode() if definition else None,
        environments.setup.grading.model_dump_json(),
    )
    every = [replace(t, split=HELDOUT_ROW) if is_heldout_row(t) else t for t in read if t.environment == name]
    with blaming(environment, "annotate", "the chosen tasks"):
        annotated = environment.annotate(chosen, every)
    # A correction may have changed the cluster of a chosen task.
    held_out = {_cluster(environment, task) for task in (*every, *annotated) if task.split != TRAIN_SPLIT}

    def completed(task: Task) -> Task:
        cluster, flags = _cluster(environment, task), task.flags
        is_train = task.split == TRAIN_SPLIT and not is_heldout_row(task)
        if is_train and cluster and cluster in held_out and "heldout_gold" not in flags:
            flags = [*flags, "heldout_gold"]
        with blaming(environment, "for_report", f"task '{task.task_id}'"):
            given = msgspec.to_builtins(environment.for_report(task))
            shown = msgspec.convert(given, Shown)  # checks its types
        return replace(
            task,
            flags=flags,
            cluster=cluster,
            shown=shown,
            grading=task.grading or grading,
            definition=encoded,
            trainable=is_train and task.excluded is None and untrainable.isdisjoint(flags),
        )

    return list(map(completed, annotated))


def _cluster(environment: Environment, task: Task) -> str | None:
    with blaming(environment, "cluster", f"task '{task.task_id}'"):
        key = environment.cluster(task)
        return None if is_blank(key) else digest(task.environment, key)[:16]


def _corrected(
    tasks: Iterable[Task],
    rows: Mapping[str, Row],
    environments: Environments,
    audit: Auditor,
    others: Sequence[Task],
) -> dict[str, Task]:
    """Those that their row changes, audited. A blank target takes its type from the `others`."""
    dropped, changed, usual = [], [], functools.cache(lambda: _filled_targets(others))
    for task in tasks:
        if reason := reason_to_drop(row := rows[task.task_id]):
            dropped.append(replace(task, excluded=f"dropped: {reason}"))
            continue
        if not isinstance(task, TypedTask):  # whose environment reads its own types
            known = usual() | _filled_targets([task])
            row = typed_like(row, {key: known.get(key) for key in map(column_key, task.target)})
        if (mended := environments[task.environment].corrected(task, row)) != task:
            changed.append(replace(mended, flags=[*task.flags, "corrected_gold"]))
    return {task.task_id: task for task in (*dropped, *audit(changed))}


def _filled_targets(tasks: Iterable[Task]) -> dict[str, Any]:
    return {column_key(k): v for task in tasks for k, v in task.target.items() if not is_blank(v)}


def _tell_what_changed(path: Path, rows: Mapping[str, Row], chosen: Sequence[Task]) -> None:
    """So that a misnamed column does not pass unnoticed."""
    named = [task for task in chosen if task.task_id in rows]
    dropped = sum((task.excluded or "").startswith("dropped") for task in named)
    corrected = sum("corrected_gold" in task.flags for task in named)
    unchosen = len(rows) - len(named)
    pairs = f" Pairs to drop: {count:,}." if (count := len(dropped_pairs(path))) else ""
    tasks = f"{corrected:,} corrected, {dropped:,} dropped, {unchosen:,} not among the chosen tasks."
    say(f"{path}: {tasks}{pairs}")
    if idle := len(named) - corrected - dropped:
        say(f"Warning: {idle:,} of its rows give neither a `drop` nor another target, such as a new `sql`.")


def _auditor(
    source: DataSource, questions: Sequence[Task], environments: Environments, staged: Collection[str]
) -> Auditor:
    def audit(name: str, tasks: Sequence[Task]) -> list[Task]:
        if name not in staged:
            return [replace(task, excluded=f"no_stage: none has `environment: {name}`") for task in tasks]
        with blaming(environments[name], "audit", f"the tasks of {source.path}"):
            audited = list(environments[name].audit(tasks))
            if [task.task_id for task in audited] != [task.task_id for task in tasks]:
                raise UserCodeError(
                    f"The audit of '{name}' must return every task, in order. To leave one out, return "
                    '`dataclasses.replace(task, excluded="kind: reason")`, so that it is listed.'
                )
        if all(isinstance(task, TypedTask) for task in audited):  # whose environment knows its own fields
            return audited
        every = [task for task in questions if task.environment == name]
        return _without_blank_targets(environments[name], audited, every)

    def audit_all(tasks: Sequence[Task]) -> list[Task]:
        """No environment gets the chance to bring a held-out row back."""
        done = iter(_by_environment([task for task in tasks if not is_heldout_row(task)], audit))
        return [task if is_heldout_row(task) else next(done) for task in tasks]

    return audit_all


def _by_environment(tasks: Sequence[Task], work: Callable[[str, Sequence[Task]], list[Task]]) -> list[Task]:
    names = dict.fromkeys(task.environment for task in tasks)
    done = {name: iter(work(name, [task for task in tasks if task.environment == name])) for name in names}
    return [next(done[task.environment]) for task in tasks]


def _refuse_repeated_sources(sources: Sequence[DataSource]) -> None:
    entries = [(source.split, source.path.resolve()) for source in sources]
    for position, (split, path) in enumerate(entries):
        if (split, path) in entries[:position]:
            raise ConfigError(f"data[{position}]: {path} is already listed for split '{split}'. Remove one.")


def _derived_id(split: str, texts: Iterable[str], occurrences: Counter[tuple[str, ...]]) -> str:
    """Part of every cache key, so it must never change. It holds no row number, folder or target."""
    identity = (split, *(" ".join(unicodedata.normalize("NFC", text).split()) for text in texts))
    occurrences[identity] += 1
    return digest(*identity, occurrences[identity])[:16]


def _without_blank_targets(environment: object, tasks: Sequence[Task], every: Sequence[Task]) -> list[Task]:
    """Excludes a task that lacks all of its target, or a part that most of its family has in `every`.

    A row's other fields are often notes, which may well be blank. The target is what its scoring code names.
    """
    named = {column_key(text) for text in _texts_in(environment)} - set(map(column_key, _LABELS))
    usual = set(map(column_key, _USUAL))
    sizes, filled = Counter[str](), Counter[tuple[str, str]]()
    for task in every:
        sizes[task.family] += 1
        filled.update(
            {(task.family, name): int(not _is_missing(value)) for name, value in task.target.items()}
        )

    def among(names: set[str], keys: set[str]) -> set[str]:
        return {name for name in names if column_key(name) in keys}

    fields = {family: {name for own, name in filled if own == family} for family in sizes}

    def checked(task: Task) -> Task:
        target, present = task.target, fields.get(task.family, set())
        wanted = among(present, named) or among(present, usual)
        blank = sorted(name for name in wanted if _is_missing(target.get(name)))
        if len(blank) < len(wanted):
            needed = among(wanted, usual) or wanted  # beside an `answer`, a `unit` is optional
            blank = [n for n in blank if n in needed and 2 * filled[task.family, n] >= sizes[task.family]]
        return replace(task, excluded=f"no_target: its `{blank[0]}` is blank") if blank else task

    return [task if task.excluded else checked(task) for task in tasks]


def _is_missing(value: object) -> bool:
    return is_blank(value) or (isinstance(value, str) and value.strip() in _NO_NUMBER)


def _texts_in(environment: object) -> Iterator[str]:
    """The strings in its scoring methods, and in the options, constants and helpers that those use."""
    modules = {kind.__module__ for kind in type(environment).__mro__[:-1]} - {"rollmill.environments.base"}
    seen = set()

    def members(names: Sequence[str]) -> list[object]:
        return [inspect.getattr_static(environment, name, None) for name in names]

    def texts(items: Iterable[object], scope: dict[str, object]) -> Iterator[str]:
        for item in items:
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, str):
                yield item
            elif isinstance(item, tuple | list):
                yield from texts(item, scope)
            elif isinstance(item, CodeType):
                used = [*members(item.co_names), *map(scope.get, item.co_names)]
                yield from texts([*item.co_consts, *used], scope)
            elif isinstance(item, type) and item.__module__ in modules:
                yield from texts(vars(item).values(), scope)
            elif isinstance(item, FunctionType | staticmethod) and item.__module__ in modules:
                function = inspect.unwrap(item)
                yield from texts([function.__code__], function.__globals__)

    return texts(members(_SCORING), {})
