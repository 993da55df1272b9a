"""Runs each gold query before any model does, and says what is wrong with it."""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rollmill.core.config.grading import Grading
from rollmill.core.errors import InputError
from rollmill.core.task import Shown
from rollmill.environments.sql.databases import content_digests, locate, suite_files
from rollmill.environments.sql.executor import Executor, UnreadableDatabaseError
from rollmill.environments.sql.grader import chunks, graded_text, grading_of
from rollmill.environments.sql.messages import Cell, Database, Execution, Query, decode_rows
from rollmill.environments.sql.preview import PreviewStyle, describe
from rollmill.environments.sql.summary import summarise
from rollmill.environments.sql.task import SqlTask

_EXCLUSIONS = {"timeout": "gold_timeout", "too_large": "gold_too_large", "no_sql": "no_gold"}
_GOLD_FLAGS = ("empty_gold", "null_gold", "zero_gold", "tie_at_limit", "unstable_gold")
_ZERO = re.compile(r"\s*(?:[-+]?0+(?:\.0*)?\s*%?)?\s*")
_LIMIT = re.compile(r"\blimit\b", re.IGNORECASE)


class GoldFinding(NamedTuple):
    excluded: str | None
    flags: tuple[str, ...] = ()
    preview: str | None = None


def audit(
    executor: Executor, grading: Grading, tasks: Sequence[SqlTask], cache: Path | None
) -> list[SqlTask]:
    places, unusable = _places(executor, grading, {task.db_path for task in tasks if not task.excluded})
    digests = content_digests(set(itertools.chain(*places.values())), cache)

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
        return replace(found, content_digest=digests[places[task.db_path][0]])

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
        except InputError:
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
        gold: [Query(gold.database, sql) for sql in tie_variants(gold.sql, len(execution.columns))]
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
    tied = any(each.status == "ok" and each.set_digest != gold.set_digest for each in variants)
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


def tie_variants(sql: str, columns: int) -> Iterator[str]:
    """For each LIMIT, the query with ties broken one way and the other. Without a tie, all agree with it.

    The keys are put into the text as written, since sqlglot's own text can give another result.
    """
    if not (keywords := [found.start() for found in _LIMIT.finditer(sql)]):
        return
    from sqlglot import exp

    from rollmill.environments.sql.syntax import parse

    statement = parse(sql)
    for limit in statement.find_all(exp.Limit) if statement else ():
        query, starts = limit.parent, [node.meta["start"] for node in limit.walk() if "start" in node.meta]
        if isinstance(query, exp.Query) and starts:
            at = max((each for each in keywords if each < min(starts)), default=0)
            width = columns if query is statement else len(query.selects)
            for direction in ("ASC", "DESC"):
                keys = ", ".join(f"{position + 1} {direction}" for position in range(width))
                yield f"{sql[:at]}{',' if query.args.get('order') else ' ORDER BY'} {keys} {sql[at:]}"
