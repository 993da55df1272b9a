"""Text-to-SQL tasks on read-only SQLite, DuckDB and PostgreSQL."""

import functools
import itertools
import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from rollmill.core.config.environments import stored_grading
from rollmill.core.config.training import SQL_PLACEHOLDER
from rollmill.core.errors import InputError
from rollmill.core.task import Shown, Task
from rollmill.environments.base import Environment, Outcome, Session, Step, TaskRow
from rollmill.environments.sql import rows as reading
from rollmill.environments.sql.audit import Overlap, audit
from rollmill.environments.sql.connection import Database, Query
from rollmill.environments.sql.databases import content_digest, content_digests, locate, mention_unused_suites
from rollmill.environments.sql.dialects import SQLITE, MissingDatabaseError, is_server
from rollmill.environments.sql.executor import SQLITE_VERSION, Executor
from rollmill.environments.sql.extraction import final_sql, first_sql, submitted_sql
from rollmill.environments.sql.grader import Attempt, grade, grading_of, open_probes, suite_of
from rollmill.environments.sql.lexer import one_line
from rollmill.environments.sql.preview import describe
from rollmill.environments.sql.ready_prompts import ReadyPrompts, local_prompt_files
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.rows import Row

# More than a small job has cores, so that a few endless queries do not hold up every other episode.
MIN_EXPLORERS = 8
# A syntax error. A blank would shift Spider's lines, and BIRD's grader would match it to an empty gold.
NO_ANSWER = "NO ANSWER"
BIRD_SEPARATOR = "\t----- bird -----\t"

REMINDER = (
    "No query found. Put one in a code block to see its result, "
    "or write `Final SQL query:` before the block to submit it."
)


def _for_bird(tasks: Sequence[Task], answers: Mapping[str, str]) -> str:
    entries = {}
    for task in map(SqlTask.of, tasks):
        sql = answers.get(task.task_id, NO_ANSWER)
        whole = one_line(sql) if BIRD_SEPARATOR.rstrip() in sql else sql
        entries[task.position] = f"{whole}{BIRD_SEPARATOR}{task.db_id or ''}"
    return json.dumps(entries, indent=1)


def _for_spider(tasks: Sequence[Task], answers: Mapping[str, str]) -> str:
    return "".join(f"{one_line(answers.get(task.task_id, '')) or NO_ANSWER}\n" for task in tasks)


class SqlEnvironment(Environment):
    """Any thread may use it."""

    inputs = SqlTask.INPUTS
    synonyms = reading.SYNONYMS
    answer_name = "sql"
    tools_by_default = False
    prediction_formats = MappingProxyType({".json": _for_bird, ".sql": _for_spider})

    def __init__(self) -> None:
        grading, cache, jobs = self.setup.grading, self.setup.cache, self.setup.jobs
        self._grading, self._cache = grading, cache
        self._executor = Executor(grading, cache=cache, jobs=jobs)
        self._explorer = Executor(grading, cache=None, jobs=max(jobs, MIN_EXPLORERS))
        self._exploring_threads = ThreadPoolExecutor(self._explorer.workers, "sql-session")
        self._probes = open_probes(grading, cache)
        self._digests: dict[Database, str] = {}
        self._locators: dict[tuple[str, Path], reading.Locator] = {}  # by split and task file
        self._prompts: dict[tuple[str, str], ReadyPrompts] = {}

    def read(self, row: TaskRow) -> SqlTask:
        if (file := (row.source.split, row.source.path)) not in self._locators:
            self._locators[file] = reading.Locator(row.source)
        return reading.read_task(self._locators[file], row.cells)

    def watched_files(self, rows: Sequence[TaskRow]) -> Iterable[Path]:
        source = rows[0].source
        yield from reading.watched_files(source, [row.cells for row in rows], suite=self._grading.suite)
        yield from local_prompt_files(source.prompts) if source.prompts else ()

    def watched_state(self, rows: Sequence[TaskRow]) -> object:
        if not is_server((source := rows[0].source).databases):
            return None
        found = {}
        for url in sorted(reading.database_paths(source, [row.cells for row in rows])):
            with suppress(MissingDatabaseError):
                found[url] = content_digest(locate(url), self._cache)
        return found

    def identity(self, task: Task) -> tuple[str, ...]:
        task = SqlTask.of(task)
        return task.db_id or "", task.question, task.evidence

    def cluster(self, task: Task) -> object:
        """Paraphrases ask one database for one gold query."""
        task = SqlTask.of(task)
        return [task.db_id, re.sub(r"[\s;]+", "", task.gold_sql).lower()] if task.gold_sql else None

    def corrected(self, task: Task, row: Row) -> Task:
        task = SqlTask.of(task)
        if not row.filled(*reading.GOLD_COLUMNS) or not (golds := reading.gold_fields(row))["gold_sql"]:
            return task
        if golds == {"gold_sql": task.gold_sql, "other_golds": []}:  # the list to review shows only that one
            return task
        return replace(task, **golds, excluded=task.excluded if task.gold_sql else None)

    def audit(self, tasks: Sequence[Task]) -> list[Task]:
        """A missing database is a better reason to exclude a task than a missing prompt."""
        audited = audit(self._executor, self._grading, list(map(SqlTask.of, tasks)), self._cache)
        if self._probes and self._cache:  # here, so that jobs side by side do not each build them
            files = {t.db_path for t in audited if not t.excluded and t.dialect == SQLITE.name}
            self._probes.build(self._digests_of(set(map(locate, files))))
        for source, read in self.setup.files:
            if source.prompts and (file := (source.split, str(source.path))) not in self._prompts:
                self._prompts[file] = ReadyPrompts(source, source.prompts, list(map(SqlTask.of, read)))
        return [
            prompts.attach(task) if (prompts := self._prompts.get((task.split, task.source))) else task
            for task in audited
        ]

    def annotate(self, chosen: Sequence[Task], every: Sequence[Task]) -> list[Task]:
        from rollmill.environments.sql.schema.text import with_schema_text  # which imports pyarrow

        tasks = list(map(SqlTask.of, chosen))
        if not self._grading.suite:
            mention_unused_suites((task.db_path for task in tasks), "`grading: {suite: true}`")
        if spiders := [task for task in tasks if grading_of(task, self._grading).rule == "spider"]:
            from rollmill.environments.sql.syntax import with_hardness  # which imports sqlglot

            levelled = {task.task_id: task for task in with_hardness(spiders)}
            tasks = [levelled.get(task.task_id, task) for task in tasks]
        overlap = Overlap(list(map(SqlTask.of, every)), tasks)
        described = with_schema_text(tasks, self.setup.schema_text, self._cache, self.setup.jobs)
        return [replace(task, flags=[*task.flags, *overlap.flags(task)]) for task in described]

    def for_report(self, task: Task) -> Shown:
        """The audit has put in the gold's result."""
        task = SqlTask.of(task)
        rule = stored_grading(task.grading).rule_label
        return replace(
            task.shown, answer_name="SQL", subject=task.db_id, hint=task.evidence, golds=task.golds, rule=rule
        )

    def solution(self, task: Task) -> str | None:
        gold = SqlTask.of(task).gold_sql
        return gold and self.setup.exports.gold_reply.replace(SQL_PLACEHOLDER, gold.strip())

    def extract(self, reply: str) -> str | None:
        return first_sql(reply, is_plan=True) if self._grading.pick == "first" else final_sql(reply)

    def extract_revision(self, reply: str) -> str | None:
        return first_sql(reply, is_plan=False) if self._grading.pick == "first" else final_sql(reply)

    def grade(self, attempts: Sequence[tuple[Task, str | None]]) -> list[Outcome]:
        views = {key: SqlTask.of(task) for key, task in {id(task): task for task, _ in attempts}.items()}
        typed = [(views[id(task)], sql) for task, sql in attempts]
        outcomes = self._grade(typed)
        for (task, _), outcome in zip(typed, outcomes, strict=True):
            if self.setup.for_reward and outcome.status == "gold_error":
                (gold,) = self._grade([(task, task.gold_sql)])
                raise InputError(
                    f"The gold query of task '{task.task_id}' fails on {task.db_path}: {gold.error}."
                )
        return outcomes

    def _grade(self, attempts: Sequence[tuple[SqlTask, str | None]]) -> list[Outcome]:
        databases = {path: locate(path) for path in {task.db_path for task, _ in attempts}}
        suites = {path: suite_of(path, self._grading) for path in databases}
        digests = self._digests_of({*databases.values(), *itertools.chain(*suites.values())})
        located = [
            Attempt(
                databases[t.db_path],
                t.gold_sql or "",
                sql or "",
                tuple(t.other_golds),
                suites[t.db_path],
                stored_grading(t.grading).rule,
            )
            for t, sql in attempts
        ]
        return grade(
            self._executor,
            self._grading,
            located,
            digests,
            probes=self._probes,
            names_mistakes=self.setup.names_mistakes,
        )

    def _digests_of(self, databases: set[Database]) -> dict[Database, str]:
        """Of the data as they are now, which may no longer be those of the audit."""
        if not self._cache:
            return {}
        self._digests |= content_digests(databases - self._digests.keys(), self._cache)
        return {database: self._digests[database] for database in databases}

    def tools(self, task: Task) -> Sequence[Callable[..., Any]]:
        async def run_sql(query: str) -> str:
            """Runs a read-only SQLite query, and gives its first rows or its error.

            Args:
                query: One SELECT statement.
            """
            return (await self._feedback_on(task, query))[0]

        run_sql.__doc__ = str(run_sql.__doc__).replace(SQLITE.name, SqlTask.of(task).dialect)
        return [run_sql]

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Session]:
        yield SqlSession(functools.partial(self._feedback_on, task))

    async def _feedback_on(self, task: Task, sql: str) -> tuple[str, float]:
        import asyncio

        def run() -> tuple[str, float]:
            started = time.monotonic()  # there is a worker for each thread, so the wait is over by now
            ((query, execution),) = self._explorer.run([Query(locate(SqlTask.of(task).db_path), sql)]).items()
            return describe(query, execution, self._grading.preview)[0], time.monotonic() - started

        return await asyncio.get_running_loop().run_in_executor(self._exploring_threads, run)

    def episode_settings(self) -> object:
        shaping = self._grading.model_dump(
            mode="json", exclude={"rule", "drop_distinct", "pick", "suite", "probes"}
        )
        return {**shaping, "sqlite_version": SQLITE_VERSION, "reminder": REMINDER}

    def close(self) -> None:
        self._executor.close()
        self._explorer.close()
        self._exploring_threads.shutdown(cancel_futures=True)
        if self._probes:
            self._probes.close()


class SqlSession(Session):
    """An episode in which the agent explores a database before it answers. It is never given the gold."""

    tools_replace_step = True

    def __init__(self, feedback_on: Callable[[str], Awaitable[tuple[str, float]]]) -> None:
        """`feedback_on` also gives the seconds that the query took."""
        self._feedback_on = feedback_on
        self._latest: str | None = None

    async def step(self, reply: str) -> Step:
        submitted = submitted_sql(reply)
        sql = submitted or final_sql(reply)
        if sql is None:
            return Step(action=None, observation=REMINDER)
        self._latest = sql
        observation, seconds = (None, 0.0) if submitted else await self._feedback_on(sql)
        return Step(action=sql, observation=observation, seconds=seconds)

    async def answer(self) -> str | None:
        """The submitted query. An episode that a limit cuts short is graded on its latest."""
        return self._latest
