"""What an environment is. The built-in ones and a user's own are subclasses of the same class."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config.data import DataSource
from rollmill.core.config.environments import Grading, Sandbox, SchemaText
from rollmill.core.config.stages import Stage
from rollmill.core.config.training import Exports
from rollmill.core.ids import digest
from rollmill.core.names import Fields
from rollmill.core.records import Status
from rollmill.core.task import Shown, Task
from rollmill.environments.asking import Asks, scoring_loop
from rollmill.environments.user_code import LoadedCode, blaming
from rollmill.tasks.rows import Row, Synonyms
from rollmill.tasks.selection import Auditor, overlap_flags

# The text of a file that a benchmark's own grader reads, from the tasks and their answers by task id.
PredictionFormat = Callable[[Sequence[Task], Mapping[str, str]], str]
# A reward, or a dict with `reward`, optionally `correct`, and any further numbers, which are its parts.
Score = float | Mapping[str, float]


class TaskRow(Fields):
    """The fields of one row of a task file."""

    def __init__(self, cells: Row, source: DataSource) -> None:
        super().__init__(cells.record.fields)
        self.cells = cells  # finds a field under any spelling, and names the row's line in an error
        self.source = source  # the file's entry in `data`


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings of a run that an environment may need, and what its job may use."""

    grading: Grading = field(default_factory=Grading)
    sandbox: Sandbox = field(default_factory=Sandbox)
    schema_text: SchemaText = field(default_factory=SchemaText)
    exports: Exports = field(default_factory=Exports)
    cache: Path | None = None
    image_cache: Path | None = None  # holds tasks' images, also where nothing else is cached
    fetches: bool = True  # False where no image may be downloaded
    jobs: int = 1
    names_mistakes: bool = True  # False where only the reward is read
    for_reward: bool = False  # a trainer asks, and no audit stands between it and a task that has gone bad
    code: LoadedCode | None = None  # of a user's environment
    files: Sequence[tuple[DataSource, Sequence[Task]]] = ()  # for the audit: all tasks that were read


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """One graded answer. Later stages may see `feedback`, `error` and `preview`."""

    status: Status
    reward: float
    correct: bool
    feedback: str
    error: str | None = None
    preview: str | None = None
    result_digest: str | None = None  # equal for answers that count as one in a vote
    rule: str
    sqlite_version: str | None = None
    flags: tuple[str, ...] = ()  # reasons to doubt the answer, whatever its reward
    fragile: bool | None = None  # of a right answer that was probed: on altered data it is not right
    mistakes: tuple[str, ...] = ()  # of a wrong answer: how it departs from the target. No model sees them
    parts: tuple[tuple[str, float], ...] = ()  # the further numbers of a score, each with its name
    correct_assumed: bool = False  # the score did not say, so `correct` means a reward of 1 or more
    judge_replies: tuple[str, ...] = ()  # to what the score asked. No stage sees them


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageSizes:
    """The disk that tasks' images take."""

    stored: int = 0
    stored_bytes: int = 0
    missing: int = 0
    missing_bytes: int | None = None  # a guess, from those that could be asked about
    problems: Sequence[str] = ()  # of those that could not


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    action: str | None = None  # what the reply asked to run
    observation: str | None  # the next user message, or None to end the episode
    seconds: float = field(default=0.0, compare=False)  # of the action itself, without any wait for its turn


class Session(Asks):
    """One episode's private state. This one takes the first reply as the answer."""

    tools: Sequence[Callable[..., Any]] = ()  # in place of the environment's, where they act on this session
    tools_replace_step = False  # True where `step` only runs commands that are written as text

    async def step(self, reply: str) -> Step:
        """Answers a reply that calls no tool."""
        return Step(observation=None)

    async def answer(self) -> Any:
        """What `score` gets: any JSON value. With None, the answer is sought in the last reply."""
        return None


class Environment(Asks):
    """A kind of task: how a row is read, what a model may see, and how an answer is scored.

    Only `score` is required. A bad answer scores zero, and a fault of the environment itself raises.
    """

    # What most classes define.

    inputs: Sequence[str] = ("question",)  # the fields that templates see. The others form the target
    votes = True  # whether equal answers can be told, so that a vote means something
    models: Sequence[str] = ()  # the keys of the config's `models` that `ask` may name
    setup: Setup  # given to it, before `__init__` is called

    def score(self, task: Task, answer: Any) -> Score | Awaitable[Score]:
        """1 is correct, unless a dict says what is. It is not called for None, which scores 0."""
        raise NotImplementedError

    def score_batch(self, tasks: Sequence[Task], answers: Sequence[Any]) -> Iterable[Score]:
        """Define this in place of `score` where many answers are quicker together."""
        raise NotImplementedError

    def extract(self, reply: str) -> Any:
        """The answer in a reply without its reasoning, or None."""
        return reply.strip() or None

    def feedback(self, task: Task, answer: Any) -> str:
        """What later stages may see of this answer, as `draft.feedback`."""
        return ""

    def read(self, row: TaskRow) -> Mapping[str, Any] | Task:
        """The task's fields, which `inputs` divides, or else the task itself."""
        return row

    def audit(self, tasks: Sequence[Task]) -> list[Task]:
        """The same tasks in order, with `excluded` set on those that cannot run, and any `flags`."""
        return list(tasks)

    def cluster(self, task: Task) -> object:
        """Any JSON value that is equal for paraphrases, or None for a task that has none."""
        return None

    def solution(self, task: Task) -> str | None:
        """A right reply, for SFT before any sampling."""
        return None

    def installed(self) -> object:
        """Changes with the programs and files that grading uses, so that answers are graded again."""
        return None

    # Many turns.

    tools_by_default = True  # False where a stage must ask for them, as it can also act through text

    def tools(self, task: Task) -> Sequence[Callable[..., Any]]:
        """Typed functions with docstrings. Each episode asks anew, so they may hold its state."""
        return ()

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Session]:
        yield Session()

    def episode_settings(self) -> object:
        """Whatever shapes observations, for an episode's cache key."""
        return None

    # For tasks with fixed fields, or with files of their own.

    synonyms: Synonyms = ()  # every field that a row may have

    def watched_files(self, rows: Sequence[TaskRow]) -> Iterable[Path]:
        """The files that these rows of one task file refer to, whose change calls for a new audit."""
        return ()

    def watched_state(self, rows: Sequence[TaskRow]) -> object:
        """The same for what they refer to that is no file, such as a server's data: any JSON value."""
        return None

    def identity(self, task: Task) -> tuple[str, ...]:
        """What makes two rows the same question. A task without an id gets one from this."""
        return tuple(map(str, task.inputs.values()))

    def corrected(self, task: Task, row: Row) -> Task:
        """The task with the target that this row of the user's corrections gives it."""
        target = task.target
        given = {name: row.record.get(name) for name in target if row.filled(name)}
        return replace(task, target_json=msgspec.json.encode(target | given).decode()) if given else task

    def annotate(self, chosen: Sequence[Task], every: Sequence[Task]) -> list[Task]:
        """Completes the chosen tasks, with flags for what they share with any other that was read."""
        flags = overlap_flags(every, self.identity)
        return [replace(task, flags=[*task.flags, *flags(task)]) for task in chosen]

    # For tasks whose metadata names an `image`.

    def fetch_images(self, tasks: Sequence[Task], choose: Callable[[Auditor], list[Task]]) -> list[Task]:
        """Returns the tasks that `choose` takes, whose audit then needs no network."""
        raise NotImplementedError

    def image_sizes(self, tasks: Sequence[Task]) -> ImageSizes:
        raise NotImplementedError

    # For grades that say more than a score, and graders that need programs or processes.

    def grade(self, attempts: Sequence[tuple[Task, Any]]) -> list[Outcome]:
        """One outcome for each task and answer, in order. An answer may be None.

        An outcome without feedback gets it from `feedback`, if a later stage follows.
        """
        scores = iter(_scores(self, [attempt for attempt in attempts if attempt[1] is not None]))
        return [_outcome(self, answer, {} if answer is None else next(scores)) for _, answer in attempts]

    def extract_revision(self, reply: str) -> Any:
        """`extract`, for a stage that has an answer above it."""
        return self.extract(reply)

    def check_machine(self) -> None:
        """Raises if this machine lacks something that episodes or grading need."""

    def close(self) -> None:
        """Frees processes and connections."""

    # For the report and the exports.

    answer_name = "answer"  # what templates and the report call an answer
    prediction_formats: Mapping[str, PredictionFormat] = {}  # by the suffix of their files

    def for_report(self, task: Task) -> Shown:
        """What the report tells of a task."""
        return Shown(answer_name=self.answer_name)


def defines(environment: Environment, method: str) -> bool:
    return getattr(type(environment), method) is not getattr(Environment, method)


def has_judge(environment: Environment) -> bool:
    """Whether its `score` can ask a model."""
    is_async = any(map(inspect.iscoroutinefunction, (environment.score, inspect.unwrap(environment.score))))
    takes_batches = defines(environment, "grade") or defines(environment, "score_batch")
    return bool(environment.models) and is_async and not takes_batches


def judges(environment: Environment, stage: Stage) -> Sequence[str]:
    """The models that grading this stage may ask."""
    return environment.models if stage.output == "answer" and has_judge(environment) else ()


def offers_tools(environment: Environment, stage: Stage) -> bool:
    """Whether it may. Only opening a session shows whether that has any."""
    code = environment.setup.code
    in_session = bool(code and defines(environment, "session") and code.mentions("tools"))
    return wants_tools(environment, stage) and (in_session or defines(environment, "tools"))


def wants_tools(environment: Environment, stage: Stage) -> bool:
    return stage.many_turn and (environment.tools_by_default if stage.tools is None else stage.tools)


def as_text(answer: object) -> str:
    """An answer as tables hold it."""
    return str(answer).encode(errors="replace").decode()


def _scores(environment: Environment, attempts: Sequence[tuple[Task, Any]]) -> list[dict[str, float]]:
    if attempts and defines(environment, "score_batch"):
        tasks, answers = map(list, zip(*attempts, strict=True))
        subject = f"{len(tasks):,} answers, the first to task '{tasks[0].task_id}'"
        with blaming(environment, "score_batch", subject, calls=len(tasks)):
            scores = [_checked(score) for score in environment.score_batch(tasks, answers)]
            if len(scores) != len(tasks):
                raise ValueError(f"it gave {len(scores):,} scores")
        return scores
    scores = []
    for task, answer in attempts:
        with blaming(environment, "score", f"task '{task.task_id}'"):
            score = environment.score(task, answer)
            if inspect.isawaitable(score):
                score = scoring_loop().run_until_complete(score)
            scores.append(_checked(score))
    return scores


def outcome_of(environment: Environment, answer: Any, score: object) -> Outcome:
    """Of what `score` returned."""
    return _outcome(environment, answer, _checked(score))


def _outcome(environment: Environment, answer: Any, score: dict[str, float]) -> Outcome:
    parts = dict(score)
    reward, correct = parts.pop("reward", 0.0), parts.pop("correct", None)
    return Outcome(
        status="no_sql" if answer is None else "ok",
        reward=reward,
        correct=reward >= 1 if correct is None else bool(correct),
        correct_assumed=correct is None and answer is not None,
        parts=tuple(parts.items()),
        feedback="No answer was found." if answer is None else "",
        result_digest=None if answer is None else digest(as_text(answer)),
        rule=type(environment).__name__,
    )


def _checked(score: object) -> dict[str, float]:
    if not isinstance(score, Mapping):
        return {"reward": _number(score, "a score")}
    if "reward" not in score or not all(isinstance(name, str) for name in score):
        raise ValueError(
            f"a score's keys must be texts and include 'reward', and it gave {list(score)!r:.80}"
        )
    if "correct" in score and score["correct"] not in (True, False):
        raise ValueError(f"a score's 'correct' must be True or False, and it gave {score['correct']!r:.60}")
    return {as_text(name): _number(value, f"a score's {name!r}") for name, value in score.items()}


def _number(score: object, subject: str) -> float:
    if not hasattr(score, "__float__") or not math.isfinite(float(score)):
        raise ValueError(f"{subject} must be a finite number, and it gave {score!r:.60}")
    return float(score)
