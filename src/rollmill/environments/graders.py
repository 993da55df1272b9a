"""From replies to outcomes: in this process for a built-in environment, and in workers for a user's.

A worker runs the user's code on its main thread, where signals work, and is ended if that code hangs. Nothing
says that such code gives the same grade twice, so its grades are stored whole. The built-in environments
store what they executed, which outlasts a change of the rule.
"""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from rollmill.core.errors import InputError, RollmillError, UserCodeError
from rollmill.core.generation import unpack_answer
from rollmill.core.ids import digest
from rollmill.core.progress import Progress
from rollmill.core.task import Task
from rollmill.environments import user_code
from rollmill.environments.asking import Models
from rollmill.environments.base import Environment, Outcome, Setup, as_text, defines, has_judge
from rollmill.environments.judged import JudgedScores, Move, Paused, WaitingScores, Worker
from rollmill.environments.loader import Definition, Environments, OnDemand, make_environment
from rollmill.environments.memo import Memo
from rollmill.environments.user_code import Watchdog, blaming, last_words
from rollmill.environments.workers import Channel, Death, Pool, Program

MOST_AT_ONCE = 256
REMEMBERED_BYTES = 2_000_000


class Submission(NamedTuple):
    """What a sample hands in."""

    task: Task
    content: str | None  # a reply without its reasoning, in which the answer is sought
    answer: str | None = None  # of an episode that has produced one
    revises: bool = False  # an answer stands above it
    wants_feedback: bool = False  # a built-in environment gives it anyway


class Graded(NamedTuple):
    answer: str | None
    outcome: Outcome


class Grader:
    """Any thread may call it."""

    def __init__(
        self, name: str, definition: Definition | None, setup: Setup, models: Models | None = None
    ) -> None:
        self._own = _InWorkers(name, definition, setup, models) if definition else None
        self._environment = self._own or make_environment(name, None, setup)

    def __call__(self, submissions: Sequence[Submission]) -> list[Graded]:
        places: dict[tuple[object, ...], int] = {}
        order = [places.setdefault((each.task.task_id, *each[1:]), len(places)) for each in submissions]
        distinct = list(dict(zip(order, submissions, strict=True)).values())
        if isinstance(environment := self._environment, _InWorkers):
            graded = environment.grade(distinct) if distinct else []
        else:
            graded = _grade(environment, [(each.task, _answer(environment, each)) for each in distinct])
        return [graded[place] for place in order]

    def was_raced(self) -> bool:
        return bool(self._own and self._own.memo.was_raced())

    def close(self) -> None:
        self._environment.close()


class Graders(OnDemand[Grader]):
    """A run's graders by environment, each made when it is first asked for."""

    def __init__(self, environments: Environments, models: Models | None = None) -> None:
        super().__init__()
        self.environments, self._models = environments, models

    def was_raced(self) -> bool:
        """Whether another job has stored a different grade first, so that what used ours must be redone."""
        return any(grader.was_raced() for grader in self._made.values())

    def _make(self, name: str) -> Grader:
        return Grader(name, self.environments.defined.get(name), self.environments.setup, self._models)


def _answer(environment: Environment, submission: Submission) -> Any:
    if submission.answer is not None or submission.content is None:
        return unpack_answer(submission.answer)
    extract = environment.extract_revision if submission.revises else environment.extract
    with blaming(environment, "extract", f"task '{submission.task.task_id}'"):
        return extract(submission.content)


def _grade(environment: Environment, attempts: Sequence[tuple[Task, Any]]) -> list[Graded]:
    with blaming(environment, "grade", f"{len(attempts):,} answers", calls=0):
        return [
            Graded(None if answer is None else as_text(answer), outcome)
            for (_, answer), outcome in zip(attempts, environment.grade(attempts), strict=True)
        ]


_Request = tuple[Submission, Graded | None]  # with its stored grade, if only the feedback is missing


def _packed(requests: Sequence[Any]) -> bytes:
    """As plain values, which are pickled several times as fast. None asks for `_Loaded`."""
    if isinstance(requests[0], Move):
        return pickle.dumps(requests[0])
    tasks = {each.task.task_id: each.task for each, _ in filter(None, requests)}
    said = [(each.task.task_id, each[1:], known) for each, known in filter(None, requests)]
    return pickle.dumps((msgspec.msgpack.encode(tasks), said))


def _unpacked(batch: bytes) -> list[_Request] | Move:
    if isinstance(sent := pickle.loads(batch), Move):
        return sent
    encoded, requests = sent
    tasks = msgspec.msgpack.decode(encoded, type=dict[str, Task])
    return [(Submission(tasks[task_id], *said), known) for task_id, said, known in requests]


class _Loaded(msgspec.Struct, tag=True, array_like=True):
    """What a worker says of the environment that it has made."""

    fingerprint: str
    gives_feedback: bool
    judges: list[str]


class _Finished(msgspec.Struct, tag=True, array_like=True, gc=False):
    fingerprint: str  # a worker that starts after an edit runs other code
    has_feedback: bool
    graded: Graded


class _Failed(msgspec.Struct, tag=True, array_like=True):
    pickled_error: bytes


class _InWorkers:
    """A user's environment. With `setup.cache`, it grades each submission once."""

    def __init__(self, name: str, definition: Definition, setup: Setup, models: Models | None) -> None:
        def after_death(death: Death) -> NoReturn:
            raise UserCodeError(
                last_words(*death, setup.grading.timeout_s, otherwise=f"Environment '{name}' failed")
            )

        program = Program(
            job=f"run environment '{name}'",
            main=f"{__name__}:work",
            settings=pickle.dumps((name, definition, setup)),
            encode=_packed,
            reply=_Loaded | _Finished | _Failed | Paused,
            batch_size=MOST_AT_ONCE,
            after_death=after_death,
            folder=definition.folder if Path(definition.folder).is_dir() else None,
        )
        self._program, self._pool = program, Pool[_Request | None, Any](program, setup.jobs)
        self._name, self._models = name, models
        self._judged: JudgedScores | None = None
        self._is_cached = bool(setup.cache)
        self.memo = Memo(setup.cache, "grades", name, Graded, REMEMBERED_BYTES)
        self._loaded: _Loaded | None = None
        self._loading = threading.Lock()

    def grade(self, submissions: Sequence[Submission]) -> list[Graded]:
        with self._loading:
            loaded = self._loaded = self._loaded or self._load()
        if self._is_cached:
            return self._through_cache(submissions, loaded)
        finished = self._ask([(each, None) for each in submissions])
        return [finished[position].graded for position in range(len(submissions))]

    def close(self) -> None:
        self._pool.close()
        for worker in self._judged.workers if self._judged else ():
            worker.close()
        self.memo.close()

    def _load(self) -> _Loaded:
        loaded: _Loaded = self._ask([None])[0]
        if loaded.judges:
            if self._models is None:
                raise InputError(
                    f"Environment '{self._name}' asks '{loaded.judges[0]}', which only a config can name. "
                    "Use the tasks of a run that has it under `models`."
                )
            pools = [self._pool, *(Pool[Any, Any](self._program, 1) for _ in range(1, self._pool.size))]
            self._judged = JudgedScores([Worker(pool, _unless_failed) for pool in pools], self._models)
        return loaded

    def _through_cache(self, submissions: Sequence[Submission], loaded: _Loaded) -> list[Graded]:
        """A grade has one row without feedback, and another with it once that has been wanted."""
        tasks = {each.task.task_id: each.task for each in submissions}
        judges = [self._models.identity(name) for name in loaded.judges] if self._models else []
        # Other tasks decide these two, and the definition holds a judge's address and `max_cost`.
        unread: dict[str, Any] = {"sampling_order": None, "shard_place": None}
        unread |= {"definition": None} if judges else {}
        stems = {
            task_id: digest(loaded.fingerprint, replace(task, **unread), *judges)
            for task_id, task in tasks.items()
        }
        keys = [
            digest(stems[task.task_id], content, answer, revises)
            for task, content, answer, revises, _ in submissions
        ]
        rows = [
            _row(key, each.wants_feedback and loaded.gives_feedback)
            for key, each in zip(keys, submissions, strict=True)
        ]
        with self.memo.reserving({*keys, *rows}) as (found, keep):
            missing: dict[str, _Request] = {}
            for key, row, each in zip(keys, rows, submissions, strict=True):
                if row not in found and (key not in missing or each.wants_feedback):
                    missing[key] = each, found.get(key)
            asked = list(missing)

            def hear(position: int, finished: _Finished) -> None:
                found[row := _row(asked[position], finished.has_feedback)] = finished.graded
                if finished.fingerprint == loaded.fingerprint:
                    keep(row, finished.graded)

            self._ask(list(missing.values()), hear)
        return [found.get(row) or found[key] for key, row in zip(keys, rows, strict=True)]

    def _ask(
        self,
        requests: Sequence[_Request | None],
        hear: Callable[[int, _Finished], None] = lambda *reply: None,
    ) -> dict[int, Any]:
        """The last reply to each. `hear` gets every one as it comes, so that a fault or a kill loses none."""
        last: dict[int, Any] = {}
        progress = Progress("answers graded", len(requests)) if self._is_cached else None

        def note(position: int, reply: Any) -> None:
            hear(position, reply)
            last[position] = reply
            if progress:
                progress.reach(len(last))

        if judged := self._judged:
            own = list(filter(None, requests))

            async def grade(position: int) -> None:
                each, known = own[position]
                if not known:
                    note(position, await judged.score(each))
                if known or (each.wants_feedback and self._loaded and self._loaded.gives_feedback):
                    note(position, await judged.idlest.call((each, known or last[position].graded)))

            judged.run([each.task.task_id for each, _ in own], grade)
            return last
        with closing(self._pool.run(requests)) as replies:
            for position, reply in replies:
                note(position, _unless_failed(reply))
        return last


def _unless_failed(reply: Any) -> Any:
    if isinstance(reply, _Failed):
        raise pickle.loads(reply.pickled_error)
    return reply


def _row(key: str, has_feedback: bool) -> str:
    return f"{key}+feedback" if has_feedback else key


def work(channel: Channel, settings: bytes) -> None:
    """What a worker does."""
    name, definition, setup = pickle.loads(settings)
    watchdog = user_code.watchdog = Watchdog(channel.notes, setup.grading.timeout_s)
    scorer = None
    for batch in channel.batches():
        try:
            scorer = scorer or _Scorer(make_environment(name, definition, setup), definition, channel)
            with nullcontext() if scorer.is_untimed else watchdog.streak():
                scorer.answer(_unpacked(batch))
        except RollmillError as error:
            sys.stdout.flush()
            channel.reply(0, _Failed(pickle.dumps(error)))
        sys.stdout.flush()  # of the user's prints, which ending the process would lose


class _Scorer:
    def __init__(self, environment: Environment, definition: Definition, channel: Channel) -> None:
        self._environment, self._channel = environment, channel
        judges = list(environment.models) if has_judge(environment) else []
        self._loaded = _Loaded(
            _fingerprint(environment, definition), defines(environment, "feedback"), judges
        )
        self._waiting = WaitingScores(environment, partial(_answer, environment))
        self.is_untimed = defines(environment, "grade")
        self._takes_batches = self.is_untimed or defines(environment, "score_batch")

    def answer(self, requests: Sequence[_Request] | Move) -> None:
        if isinstance(requests, Move):
            self._channel.reply(0, self._step(requests))
            return
        if not requests:
            self._channel.reply(0, self._loaded)
        for part in [list(enumerate(requests))] if self._takes_batches else zip(self._channel.turn(requests)):
            for offset, has_feedback, graded in self._finish(part):
                self._channel.reply(offset, _Finished(self._loaded.fingerprint, has_feedback, graded))

    def _step(self, move: Move) -> Paused | _Finished:
        if isinstance(state := self._waiting.step(move), Paused):
            return state
        answer, outcome = state
        return _Finished(
            self._loaded.fingerprint, False, Graded(None if answer is None else as_text(answer), outcome)
        )

    def _finish(self, requests: Sequence[tuple[int, _Request]]) -> Iterator[tuple[int, bool, Graded]]:
        """A grade comes before its feedback is made, so that a fault in that does not cost the grade."""
        environment = self._environment
        answers = {offset: _answer(environment, each) for offset, (each, _) in requests}
        new = {offset: (each.task, answers[offset]) for offset, (each, known) in requests if not known}
        grades = {offset: known for offset, (_, known) in requests if known}
        for offset, graded in zip(new, _grade(environment, list(new.values())) if new else (), strict=True):
            grades[offset] = _fitted(environment, graded) if self.is_untimed else graded
            yield offset, False, grades[offset]
        for offset, (each, known) in requests:
            # One with a known grade needs its reply, even if an edit has since removed `feedback`.
            if known or (each.wants_feedback and self._loaded.gives_feedback):
                text, outcome = grades[offset]
                if not outcome.feedback and answers[offset] is not None:
                    with blaming(environment, "feedback", f"task '{each.task.task_id}'"):
                        feedback = environment.feedback(each.task, answers[offset])
                        outcome = replace(outcome, feedback=as_text(feedback or ""))
                yield offset, True, Graded(text, outcome)


def _fitted(environment: Environment, graded: Graded) -> Graded:
    """What a user's own `grade` gave, with numbers of numpy or torch as plain ones."""
    try:
        plain = msgspec.to_builtins(graded.outcome, enc_hook=lambda number: number.item())
        return Graded(graded.answer, msgspec.convert(plain, Outcome, strict=False))
    except (msgspec.ValidationError, AttributeError) as error:
        raise UserCodeError(f"{type(environment).__name__}.grade gave an unfit outcome: {error}.") from None


def _fingerprint(environment: Environment, definition: Definition) -> str:
    """Of all that decides a grade besides the task and the submission. Empty where none is stored."""
    if not (environment.setup.cache and (code := environment.setup.code)):
        return ""
    with blaming(environment, "installed", "the key of its grades", calls=0):
        installed = environment.installed()
    return digest(version("rollmill"), code.place, code.digest, code.options, installed, definition.sandbox)
