"""Scores that ask a judge. They run in workers, and the engines are the job's, so a score moves in steps.

A step runs it until it waits for a reply. It then stays in its worker, which is free for other scores.
So any number can wait at once, and only the steps are timed.
"""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from rollmill.core.errors import MANY_FAULTS, AskError, TaskFault, UserCodeError
from rollmill.core.task import Task
from rollmill.environments.asking import DRAWS, Ask, Models, asking, scoring_loop
from rollmill.environments.base import Environment, Outcome, outcome_of
from rollmill.environments.user_code import blaming
from rollmill.environments.workers import Pool

# Scores at once. They are few until some have passed, so that a typo after an `ask` buys little.
FIRST_SCORES, MORE_PER_PASS, MOST_SCORES = 32, 8, 2048
MOST_ASKS = 1000  # of one score, since no time limit would end a loop of them
SETTLING_TURNS = 16  # of the event loop, for a reply or an error to pass through nested `gather`s


class Move(NamedTuple):
    """Starts a score, or gives it the reply to its oldest open ask. With neither, it drops the score."""

    number: int
    submission: Any = None
    reply: str | None = None


class Paused(msgspec.Struct, tag=True, array_like=True):
    asks: list[Ask] = []  # the new ones
    failure: str | None = None  # what the score raised
    is_lost: bool = False  # with its worker, which another score has ended


class _Score:
    def __init__(self, environment: Environment, task: Task, answer: Any) -> None:
        self.task, self.answer = task, answer
        self.unsent: list[Ask] = []
        self.open: deque[asyncio.Future[str]] = deque()
        self.replies: list[str] = []
        self._changed = asyncio.Event()
        self.work = scoring_loop().create_task(self._run(environment))
        self.work.add_done_callback(lambda _: self._changed.set())

    async def settle(self) -> None:
        while not (self.work.done() or self.open):
            self._changed.clear()
            await self._changed.wait()
        for _ in range(SETTLING_TURNS):
            await asyncio.sleep(0)

    async def _run(self, environment: Environment) -> object:
        with asking(self._ask, environment.models):
            return await environment.score(self.task, self.answer)  # type: ignore[misc]

    def _ask(self, ask: Ask) -> Awaitable[str]:
        if len(self.replies) + len(self.open) >= MOST_ASKS:
            raise RuntimeError(f"one score may ask {MOST_ASKS:,} times at most")
        self.unsent.append(ask)
        self.open.append(reply := scoring_loop().create_future())
        self._changed.set()
        return reply


class WaitingScores:
    """A worker's side. `extract` finds a submission's answer."""

    def __init__(self, environment: Environment, extract: Callable[[Any], Any]) -> None:
        self._environment, self._extract = environment, extract
        self._scores: dict[int, _Score] = {}

    def step(self, move: Move) -> Paused | tuple[Any, Outcome]:
        """Of a score that has ended, the answer and its outcome."""
        environment = self._environment
        if move.submission:
            if (answer := self._extract(move.submission)) is None:
                return None, outcome_of(environment, None, 0)
            score = _Score(environment, move.submission.task, answer)
        elif (known := self._scores.pop(move.number, None)) is None:
            return Paused(is_lost=True)
        elif move.reply is None:
            known.work.cancel()
            return Paused()
        else:
            (score := known).replies.append(move.reply)
            if not (waiting := score.open.popleft()).done():
                waiting.set_result(move.reply)
        try:
            with blaming(environment, "score", f"task '{score.task.task_id}'"):
                scoring_loop().run_until_complete(score.settle())
                if score.work.done():
                    outcome = outcome_of(environment, score.answer, score.work.result())
                    return score.answer, replace(outcome, judge_replies=tuple(score.replies))
        except UserCodeError as error:
            return Paused(failure=str(error))
        self._scores[move.number], asks, score.unsent = score, score.unsent, []
        return Paused(asks)


class Worker:
    """One thread uses the pool, which then always lends the same process."""

    def __init__(self, pool: Pool[Any, Any], read: Callable[[Any], Any]) -> None:
        self._pool, self._read, self._thread = pool, read, ThreadPoolExecutor(1, "score")
        self.steps = 0  # that are under way or wait for it

    async def call(self, request: object) -> Any:
        self.steps += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._call, request)
        finally:
            self.steps -= 1

    def drop(self, number: int) -> None:
        with suppress(RuntimeError):  # it has been closed
            self._thread.submit(self._call, Move(number))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def _call(self, request: object) -> Any:
        *_, (_, last) = self._pool.run([request])
        return self._read(last)


class JudgedScores:
    """The job's side, on the event loop of its engines."""

    def __init__(self, workers: Sequence[Worker], models: Models) -> None:
        self.workers, self._models, self._numbers = workers, models, itertools.count()
        self._room, self._unreleased = asyncio.Semaphore(FIRST_SCORES), MOST_SCORES - FIRST_SCORES

    @property
    def idlest(self) -> Worker:
        return min(self.workers, key=lambda worker: worker.steps)

    def run(self, task_ids: Sequence[str], grade: Callable[[int], Awaitable[None]]) -> None:
        """Grades each position. A task's fault is raised once the others are done, unless most fail."""
        faults, passed = dict[str, TaskFault](), set[str]()

        async def one(position: int) -> None:
            if task_ids[position] in faults:  # its other answers would buy verdicts that nothing uses
                return
            try:
                await grade(position)
            except TaskFault as fault:
                faults.setdefault(task_ids[position], fault)
                if len(faults) >= max(MANY_FAULTS, len(passed)):
                    raise
            else:
                passed.add(task_ids[position])
                for _ in range(min(MORE_PER_PASS, self._unreleased)):
                    self._unreleased -= 1
                    self._room.release()

        async def every() -> None:
            async with asyncio.TaskGroup() as group:
                for position in range(len(task_ids)):
                    await self._room.acquire()
                    group.create_task(one(position)).add_done_callback(lambda _: self._room.release())

        try:
            self._models.run(every())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        if faults:
            raise next(iter(faults.values()))

    async def score(self, submission: Any) -> Any:
        """A score that raises after a reply could not read it, and starts again with a new draw."""
        redraws, blamed = Counter[str](), Counter[str]()
        while True:
            ending, heard = await self._attempt(submission, redraws)
            if not isinstance(ending, Paused):
                return ending
            if ending.is_lost:
                continue
            if not heard:
                raise UserCodeError(ending.failure)
            last, reply = heard[-1]
            blamed[last.key] += 1
            if blamed[last.key] >= DRAWS or blamed.total() >= DRAWS * len(heard):
                raise AskError(
                    f"{ending.failure}. It failed on {DRAWS} draws of models.{last.model}, "
                    f"whose last reply was {reply!r:.200}."
                )
            # Replies come one at a time, so the last is the likely cause, unless a score reads all at once.
            redraws.update([last.key] if blamed[last.key] == 1 else {ask.key for ask, _ in heard})

    async def _attempt(self, submission: Any, redraws: Counter[str]) -> tuple[Any, list[tuple[Ask, str]]]:
        worker, number, task_id = self.idlest, next(self._numbers), submission.task.task_id
        asked, heard = deque[tuple[Ask, asyncio.Task[str]]](), list[tuple[Ask, str]]()
        try:
            state = await worker.call(Move(number, submission))
            while isinstance(state, Paused) and not (state.failure or state.is_lost):
                for ask in state.asks:
                    answer = self._models.answer(replace(ask, redraw=redraws[ask.key]), task_id)
                    asked.append((ask, asyncio.create_task(answer)))
                ask, reply = asked.popleft()
                heard.append((ask, await reply))
                state = await worker.call(Move(number, reply=heard[-1][1]))
            return state, heard
        except BaseException:  # the score never sees it, and so cannot make a zero of it
            worker.drop(number)
            raise
        finally:
            for _, reply in asked:
                if not (reply.cancel() or reply.cancelled()):
                    reply.exception()  # or asyncio would print it
