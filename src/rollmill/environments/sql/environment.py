"""Text-to-SQL tasks on read-only SQLite."""

import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from rollmill.core.config.grading import Grading
from rollmill.core.task import Task
from rollmill.environments.protocol import Outcome, Session
from rollmill.environments.sql.audit import audit
from rollmill.environments.sql.databases import content_digests, locate
from rollmill.environments.sql.executor import SQLITE_VERSION, Executor
from rollmill.environments.sql.extraction import final_sql, first_sql
from rollmill.environments.sql.grader import Attempt, grade
from rollmill.environments.sql.messages import Query
from rollmill.environments.sql.preview import describe
from rollmill.environments.sql.session import REMINDER, SqlSession

# More than a small job has cores, so that a few endless queries do not hold up every other episode.
MIN_EXPLORERS = 8


class SqlEnvironment:
    """Any thread may use it. Executions are stored under `cache` when one is given."""

    def __init__(self, grading: Grading, *, cache: Path | None = None, jobs: int = 1) -> None:
        self._grading, self._cache = grading, cache
        self._executor = Executor(grading, cache=cache, jobs=jobs)
        explorers = max(jobs, MIN_EXPLORERS)
        self._explorer = Executor(grading, cache=None, jobs=explorers)
        self._exploring_threads = ThreadPoolExecutor(self._explorer.workers, "sql-session")

    def audit(self, tasks: Sequence[Task]) -> list[Task]:
        return audit(self._executor, self._grading, tasks, self._cache)

    def extract(self, reply: str) -> str | None:
        return first_sql(reply, is_plan=True) if self._grading.pick == "first" else final_sql(reply)

    def extract_revision(self, reply: str) -> str | None:
        return first_sql(reply, is_plan=False) if self._grading.pick == "first" else final_sql(reply)

    def grade(self, attempts: Sequence[tuple[Task, str | None]]) -> list[Outcome]:
        audited = {task.db_path: task.content_digest for task, _ in attempts}
        databases = {path: locate(path) for path in audited}
        digests = {databases[path]: digest for path, digest in audited.items() if digest}
        if self._cache:
            digests |= content_digests(set(databases.values()) - set(digests), self._cache)
        located = [Attempt(databases[task.db_path], task.gold_sql or "", sql or "") for task, sql in attempts]
        return grade(self._executor, self._grading, located, digests)

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Session]:
        import asyncio

        database = locate(task.db_path)

        def feedback_on(sql: str) -> tuple[str, float]:
            started = time.monotonic()  # there is a worker for each thread, so the wait is over by now
            (execution,) = self._explorer.run([Query(database, sql)]).values()
            return describe(execution, self._grading.preview)[0], time.monotonic() - started

        loop = asyncio.get_running_loop()
        yield SqlSession(lambda sql: loop.run_in_executor(self._exploring_threads, feedback_on, sql))

    def episode_settings(self) -> object:
        shaping = self._grading.model_dump(mode="json", exclude={"rule", "drop_distinct", "pick"})
        return {**shaping, "sqlite_version": SQLITE_VERSION, "reminder": REMINDER}

    def close(self) -> None:
        self._executor.close()
        self._explorer.close()
        self._exploring_threads.shutdown(cancel_futures=True)
