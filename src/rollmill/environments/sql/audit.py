"""Runs each gold query before any model does, and says what is wrong with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.core.config.grading import Grading
from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.environments.sql.databases import content_digests, locate
from rollmill.environments.sql.executor import Executor, UnreadableDatabaseError
from rollmill.environments.sql.grader import chunks, graded_text
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.messages import Database, Execution, Query
from rollmill.environments.sql.preview import PreviewStyle, describe

_EXCLUSIONS = {"timeout": "gold_timeout", "too_large": "gold_too_large", "no_sql": "no_gold"}
_GOLD_FLAGS = ("empty_gold", "null_gold", "tie_at_limit", "unstable_gold")

GoldFinding = tuple[str | None, list[str], str | None]  # the exclusion, the flags and the result's preview


def audit(executor: Executor, grading: Grading, tasks: Sequence[Task], cache: Path | None) -> list[Task]:
    databases, unusable = open_databases(executor, {task.db_path for task in tasks if not task.excluded})
    digests = content_digests(set(databases.values()), cache)
    golds = [
        Query(databases[task.db_path], graded_text(grading, task.gold_sql or ""))
        if not task.excluded and task.db_path in databases
        else None
        for task in tasks
    ]
    distinct = sorted(dict.fromkeys(filter(None, golds)), key=lambda query: query.database.path)
    findings: dict[Query, GoldFinding] = {}
    for chunk, advance in chunks("Checking gold queries", distinct):
        findings.update(_examine(executor, chunk, digests, grading.preview, advance))

    settings, audited = grading.model_dump_json(), []
    for task, gold in zip(tasks, golds, strict=True):
        if gold is None:
            audited.append(replace(task, excluded=task.excluded or unusable[task.db_path]))
            continue
        excluded, flags, result = findings[gold]
        flags = [flag for flag in task.flags if flag not in _GOLD_FLAGS] + flags
        found = replace(task, excluded=excluded, flags=flags, gold_result=result)
        audited.append(replace(found, content_digest=digests[gold.database], grading=settings))
    return audited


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
    advance: Callable[[float], None],
) -> Iterator[tuple[Query, GoldFinding]]:
    ran = executor.run(golds, digests, lambda share: advance(share / 2))
    probes = {
        gold: [Query(gold.database, sql) for sql in tie_probes(gold.sql, len(execution.columns))]
        for gold, execution in ran.items()
        if execution.status == "ok" and not execution.unstable
    }
    probed = executor.run(
        (q for each in probes.values() for q in each), digests, lambda share: advance(share / 2)
    )
    for gold, execution in ran.items():
        yield gold, _finding(execution, [probed[probe] for probe in probes.get(gold, ())], style)


def gold_exclusion(failed: Execution) -> str:
    return f"{_EXCLUSIONS.get(failed.status, 'gold_error')}: {failed.error}"


def _finding(gold: Execution, probes: list[Execution], style: PreviewStyle) -> GoldFinding:
    if gold.status != "ok":
        return gold_exclusion(gold), [], None
    tied = any(probe.status == "ok" and probe.set_digest != gold.set_digest for probe in probes)
    raised = (gold.row_count == 0, gold.only_null, tied, gold.unstable)
    flags = [flag for flag, applies in zip(_GOLD_FLAGS, raised, strict=True) if applies]
    return None, flags, describe(gold, style)[1]


@dataclass
class _Scope:
    """The statement, or one pair of parentheses in it."""

    columns: int = 1
    in_select_list: bool = False
    ordered: bool = False


def tie_probes(sql: str, columns: int) -> list[str]:
    """For each LIMIT, the query with ties broken one way and the other. Without a tie, all agree with it."""
    if "limit" not in sql.lower():
        return []
    probes, scopes = [], [_Scope()]
    for token in tokens(sql):
        word, scope = token[0].upper(), scopes[-1]
        if word == "(":
            scopes.append(_Scope())
        elif word == ")" and len(scopes) > 1:
            scopes.pop()
        elif word == "SELECT":
            scopes[-1] = _Scope(in_select_list=True)
        elif word == "," and scope.in_select_list:
            scope.columns += 1
        elif word in ("FROM", "WHERE", "GROUP", "ORDER"):
            scope.in_select_list, scope.ordered = False, word == "ORDER"
        elif word == "LIMIT":
            width = columns if len(scopes) == 1 else scope.columns
            for direction in ("ASC", "DESC"):
                keys = ", ".join(f"{position + 1} {direction}" for position in range(width))
                clause = f"{',' if scope.ordered else ' ORDER BY'} {keys} "
                probes.append(sql[: token.start()] + clause + sql[token.start() :])
    return probes
