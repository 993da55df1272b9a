"""What is wrong with a task before any model sees it: its gold queries, and what it shares with others."""

import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rollmill.core.config.environments import Grading
from rollmill.core.task import TRAIN_SPLIT, Shown
from rollmill.environments.sql.connection import Cell, Database, Execution, Query, decode_rows
from rollmill.environments.sql.databases import content_digest, content_digests, locate, suite_files
from rollmill.environments.sql.dialects import MissingDatabaseError, dialect_of, is_server
from rollmill.environments.sql.executor import Executor, UnreadableDatabaseError
from rollmill.environments.sql.grader import chunks, graded_text, grading_of
from rollmill.environments.sql.preview import PreviewStyle, describe
from rollmill.environments.sql.rules import summarise
from rollmill.environments.sql.schema.structure import names_in
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.selection import question_key

_EXCLUSIONS = {"timeout": "gold_timeout", "too_large": "gold_too_large", "no_sql": "no_gold"}
_GOLD_FLAGS = ("empty_gold", "null_gold", "zero_gold", "tie_at_limit", "unstable_gold")
_ZERO = re.compile(r"\s*(?:[-+]?0+(?:\.0*)?\s*%?)?\s*")
_LIMIT = re.compile(
    r"(?:\boffset\s+\d+\s+(?:rows?\s+)?)?\b(?:limit|fetch(?=\s+(?:first|next)))\b", re.IGNORECASE
)


class GoldFinding(NamedTuple):
    excluded: str | None
    flags: tuple[str, ...] = ()
    preview: str | None = None


def audit(
    executor: Executor, grading: Grading, tasks: Sequence[SqlTask], cache: Path | None
) -> list[SqlTask]:
    places, unusable = _places(executor, grading, {task.db_path for task in tasks if not task.excluded})
    digests = content_digests(set(itertools.chain(*places.values())), cache)
    contents = {
        path: content_digest(own, cache) if is_server(path) else digests[own]
        for path, (own, *_) in places.items()
    }

    def runs(task: SqlTask, gold: str) -> list[Query]:
        text = graded_text(grading_of(task, grading), gold)
        return [Query(database, text) for database in places[task.db_path]]

    runnable = [task for task in tasks if not task.excluded and task.db_path in places]
    every = {query for task in runnable for gold in task.golds or [""] for query in runs(task, gold)}
    findings: dict[Query, GoldFinding] = {}
    own = {databases[0] for databases in places.values()}
    for chunk, advance in chunks(
        "Checking gold queries", sorted(every, key=lambda q: (q.database.path, q.sql))
    ):
        findings.update(_examine(executor, chunk, digests, grading.preview, own, advance))

    def audited(task: SqlTask) -> SqlTask:
        task = replace(task, grading=grading_of(task, grading).model_dump_json())
        if task.excluded or task.db_path not in places:
            return replace(task, excluded=task.excluded or unusable[task.db_path])
        by_gold = {gold: [findings[query] for query in runs(task, gold)] for gold in task.golds or [""]}
        found = _with_findings(task, by_gold)
        return replace(found, content_digest=contents[task.db_path])

    return list(map(audited, tasks))


def _places(
    executor: Executor, grading: Grading, paths: Iterable[str | None]
) -> tuple[dict[str | None, list[Database]], dict[str | None, str]]:
    """Each usable database with the rest of its suite after it, and the exclusion for each of the others."""
    databases, unusable = open_databases(executor, paths)
    places = {}
    for path, database in databases.items():
        others, damaged = open_databases(executor, suite_files(path) if grading.suite else ())
        if damaged:
            unusable[path] = next(iter(damaged.values()))
        else:
            places[path] = [database, *others.values()]
    return places, unusable


def _with_findings(task: SqlTask, by_gold: Mapping[str, Sequence[GoldFinding]]) -> SqlTask:
    """The task keeps the gold queries that run on every database, and has the flags of them all."""
    flags = [flag for flag in task.flags if flag not in _GOLD_FLAGS]
    faults = {gold: [each.excluded for each in found if each.excluded] for gold, found in by_gold.items()}
    sound = {gold: found[0] for gold, found in by_gold.items() if not faults[gold]}
    if not sound:
        return replace(task, excluded=next(iter(faults.values()))[0], flags=flags, shown=Shown())
    flags += [flag for flag in _GOLD_FLAGS if any(flag in finding.flags for finding in sound.values())]
    flags += ["broken_alternative"] if len(sound) < len(by_gold) else []
    first, *others = sound
    shown = Shown(gold_result=sound[first].preview)
    return replace(task, gold_sql=first, other_golds=others, flags=flags, shown=shown)


def open_databases(
    executor: Executor, paths: Iterable[str | None]
) -> tuple[dict[str | None, Database], dict[str | None, str]]:
    """The usable databases, and the exclusion for each of the others."""
    usable, unusable = {}, {}
    for path in paths:
        try:
            database = locate(path)
            executor.run([Query(database, "SELECT 1")])
        except MissingDatabaseError:
            unusable[path] = f"missing_database: {path}"
        except UnreadableDatabaseError as error:
            if not error.damaged:
                raise
            unusable[path] = f"unreadable_database: {path}: {error.reason}"
        else:
            usable[path] = database
    return usable, unusable


def _examine(
    executor: Executor,
    golds: Sequence[Query],
    digests: Mapping[Database, str],
    style: PreviewStyle,
    own: Container[Database],
    advance: Callable[[float], None],
) -> Iterator[tuple[Query, GoldFinding]]:
    """The tasks' `own` databases decide the flags. On the rest of a suite, a gold only has to run."""
    ran = executor.run(golds, digests, lambda share: advance(share / 2))
    variants = {
        gold: [Query(gold.database, sql) for sql in tie_variants(gold, len(execution.columns))]
        for gold, execution in ran.items()
        if execution.status == "ok" and not execution.unstable and gold.database in own
    }
    varied = executor.run(itertools.chain(*variants.values()), digests, lambda share: advance(share / 2))
    for gold, execution in ran.items():
        if execution.status == "ok":
            flags = _flags(execution, [varied[each] for each in variants.get(gold, ())])
            yield gold, GoldFinding(None, flags, describe(gold, execution, style)[1])
        else:
            yield (
                gold,
                GoldFinding(gold_exclusion(execution, None if gold.database in own else gold.database)),
            )


def gold_exclusion(failed: Execution, of_suite: Database | None = None) -> str:
    where = f" (on {of_suite.path}, in its suite)" if of_suite else ""
    return f"{_EXCLUSIONS.get(failed.status, 'gold_error')}: {failed.error}{where}"


def _flags(gold: Execution, variants: list[Execution]) -> tuple[str, ...]:
    comparable = [each for each in variants if each.status == "ok" and not (each.moved or gold.moved)]
    tied = any(each.set_digest != gold.set_digest for each in comparable)
    raised = (gold.row_count == 0, gold.only_null, _is_only_zero(gold), tied, gold.unstable)
    return tuple(itertools.compress(_GOLD_FLAGS, raised))


def _is_only_zero(gold: Execution) -> bool:
    """Whether it holds nothing but zeros, perhaps as text, and blanks. NULL alone has its own flag."""

    def is_nothing(cell: Cell) -> bool:
        return not cell or (isinstance(cell, str) and bool(_ZERO.fullmatch(cell)))

    rows = decode_rows(gold.rows or gold.head)
    if not rows or gold.only_null or not all(map(is_nothing, itertools.chain(*rows))):
        return False
    return summarise(gold.columns, [rows], unstable=False).set_digest == gold.set_digest  # no others follow


def tie_variants(gold: Query, columns: int) -> Iterator[str]:
    """For each LIMIT, the query with ties broken one way and the other. Without a tie, all agree with it.

    The keys are put into the text as written, since sqlglot's own text can give another result.
    """
    sql = gold.sql
    if not (keywords := [found.start() for found in _LIMIT.finditer(sql)]):
        return
    from sqlglot import exp

    from rollmill.environments.sql.syntax import parse

    statement = parse(sql, gold.database.dialect)
    for limit in statement.find_all(exp.Limit, exp.Fetch) if statement else ():
        query, starts = limit.parent, [node.meta["start"] for node in limit.walk() if "start" in node.meta]
        if isinstance(query, exp.Query) and starts:
            at = max((each for each in keywords if each < min(starts)), default=0)
            width = columns if query is statement else len(query.selects)
            for direction in ("ASC", "DESC"):
                keys = ", ".join(f"{position + 1} {direction}" for position in range(width))
                yield f"{sql[:at]}{',' if query.args.get('order') else ' ORDER BY'} {keys} {sql[at:]}"


# Flags that compare a task with the others: repeats, and what train shares with the held-out splits.


class Overlap:
    """Built from every question of every file, so that `limit` and `sample` hide no overlap."""

    def __init__(self, questions: Sequence[SqlTask], chosen: Sequence[SqlTask]) -> None:
        """The golds of the `chosen` tasks may have been corrected."""
        dialect_at = functools.cache(dialect_of)
        self._forms = functools.cache(lambda place, sql: _forms(sql, dialect_at(place).key))
        self._same_places = functools.cache(self._find_same_places)
        self._asked = Counter((task.split, _place(task), question_key(task.question)) for task in questions)
        self._held_out = {(place, question) for split, place, question in self._asked if split != TRAIN_SPLIT}
        held_out = [task for task in questions if task.split != TRAIN_SPLIT]
        both = [*held_out, *(task for task in chosen if task.split != TRAIN_SPLIT)]
        self._golds = {(_place(task), gold) for task in both for gold in task.golds}
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._by_file: dict[str, set[str]] = defaultdict(set)
        for place, db_id in {(_place(task), task.db_id) for task in held_out}:
            self._by_name[_name(place, db_id)].add(place)
            self._by_file[os.path.realpath(place)].add(place)

    def flags(self, task: SqlTask) -> list[str]:
        place, question = _place(task), question_key(task.question)
        found = {"repeated_question": self._asked[task.split, place, question] > 1}
        if task.split == TRAIN_SPLIT and self._held_out:
            same = self._same_places(place, task.db_id)
            found["heldout_question"] = any((other, question) in self._held_out for other in same)
            forms = [self._forms(place, gold) for gold in task.golds]
            found["heldout_gold"] = any(same & self._places_of.get(query, set()) for query, _ in forms)
            found["heldout_sql_shape"] = any(shape in self._shapes for _, shape in forms)
            found["heldout_database"] = bool(task.db_path and same)
        return [flag for flag, holds in found.items() if holds]

    @functools.cached_property
    def _shapes(self) -> set[object]:
        return {self._forms(place, gold)[1] for place, gold in self._golds}

    @functools.cached_property
    def _places_of(self) -> dict[object, set[str]]:
        places = defaultdict[object, set[str]](set)
        for place, gold in self._golds:
            places[self._forms(place, gold)[0]].add(place)
        return places

    def _find_same_places(self, place: str, db_id: str | None) -> set[str]:
        """The same file, or a namesake unless its tables differ: Spider and BIRD each have a formula_1."""
        same = self._by_file[os.path.realpath(place)]
        namesakes = self._by_name[_name(place, db_id)] - same
        return same | {other for other in namesakes if _could_be_copies(place, other)}


def _forms(sql: str, dialect: str) -> tuple[object, object]:
    """The query whatever its spelling, and the same without its values."""
    from rollmill.environments.sql.syntax import sql_shape  # which imports sqlglot

    return sql_shape(sql, dialect, with_values=True), sql_shape(sql, dialect)


def _could_be_copies(first: str, second: str) -> bool:
    ours, theirs = names_in(first), names_in(second)
    return ours <= theirs or theirs <= ours


def _place(task: SqlTask) -> str:
    return task.db_path or ""


def _name(place: str, db_id: str | None) -> str:
    return (db_id or Path(place).name).casefold()
