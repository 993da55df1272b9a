"""An episode in which the agent explores a database before it answers. It is never given the gold."""

from collections.abc import Awaitable, Callable

from rollmill.environments.base import Session, Step
from rollmill.environments.sql.extraction import final_sql, submitted_sql

REMINDER = (
    "No query found. Put one in a code block to see its result, "
    "or write `Final SQL query:` before the block to submit it."
)


class SqlSession(Session):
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
