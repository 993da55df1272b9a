"""The bash environment: an issue, a repository and a shell; the answer is a patch, graded by the tests."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollmill.core.config.environments import UNTRAINABLE
from rollmill.core.errors import ConfigError, InputError
from rollmill.core.ids import digest
from rollmill.core.task import IMAGE_FAULTS, Shown, Task
from rollmill.environments.base import Environment, ImageSizes, Outcome, TaskRow
from rollmill.environments.bash.bubblewrap import find_interpreter, installation_digest
from rollmill.environments.bash.grader import PatchGrader, solves, why_unsolved
from rollmill.environments.bash.image import Unusable
from rollmill.environments.bash.image_store import ImageStore
from rollmill.environments.bash.protection import names_tests
from rollmill.environments.bash.repository import Repositories
from rollmill.environments.bash.sandbox import check_sandbox
from rollmill.environments.bash.session import BashSession, Scheduler, find_patch, shell_tool
from rollmill.environments.bash.task import SYNONYMS, BashTask, Clones, read_task, watched_files
from rollmill.environments.bash.test_report import unmet
from rollmill.environments.bash.test_run import TestRun
from rollmill.tasks.rows import Row
from rollmill.tasks.selection import Auditor, overlap_flags, question_key

OBSERVATION_VERSION = 1  # raise it when the same commands could show an agent something else
_NO_PROGRAM = re.compile(
    r"^(?:ba)?sh: (?:(?:line )?\d+: )?(.+: (?:(?:command )?not found|No such file or directory))$", re.M
)
_NO_RUNNER = re.compile(r"^\S*python[\d.]*: No module named (?:pytest|nose2?|tox)$", re.M)
# What Python, sh, bash and unittest say of tests that they cannot start.
_NO_START = re.compile(
    r"^\S+: can't open file '(.+)'.*|^sh: \d+: (?:cannot open|Can't open) (\S+?)(?::.*)?$"
    r"|^bash: (?:line \d+: )?(\S+): Permission denied$"
    r"|^ImportError: Start directory is not importable: '(.+)'",
    re.M,
)


class BashEnvironment(Environment):
    inputs = BashTask.INPUTS
    synonyms = SYNONYMS
    answer_name = "patch"
    tools_by_default = False
    votes = False  # two patches that do the same are seldom the same text

    def __init__(self) -> None:
        self._sandbox = self.setup.sandbox
        self._grader = PatchGrader(
            self._sandbox, self.setup.grading.timeout_s, self.setup.cache, self.setup.jobs
        )
        self._clones: dict[tuple[str, Path], Clones] = {}  # by split and task file
        self._repositories = Repositories()
        self._schedulers: dict[asyncio.AbstractEventLoop, Scheduler] = {}

    def check_machine(self) -> None:
        check_sandbox(self._sandbox)

    def installed(self) -> object:
        try:
            return installation_digest(self._sandbox)
        except ConfigError as error:  # for the jobs to report, as a run that needs none of them can go on
            return str(error)

    def read(self, row: TaskRow) -> BashTask:
        if (file := (row.source.split, row.source.path)) not in self._clones:
            self._clones[file] = Clones(row.source)
        return read_task(self._clones[file], row.cells)

    def watched_files(self, rows: Sequence[TaskRow]) -> Iterable[Path]:
        return watched_files(rows[0].source, [row.cells for row in rows])

    def identity(self, task: Task) -> tuple[str, ...]:
        task = BashTask.of(task)
        return Path(task.repo or "").name, task.question, task.evidence

    def corrected(self, task: Task, row: Row) -> Task:
        return task

    def for_report(self, task: Task) -> Shown:
        return Shown(answer_name=self.answer_name, hint=BashTask.of(task).evidence)

    def annotate(self, chosen: Sequence[Task], every: Sequence[Task]) -> list[Task]:
        flags = overlap_flags(
            every, lambda task: (self.identity(task)[0].casefold(), question_key(task.question))
        )
        return [replace(task, flags=[*task.flags, *flags(task)]) for task in chosen]

    def fetch_images(self, tasks: Sequence[Task], choose: Callable[[Auditor], list[Task]]) -> list[Task]:
        store = self._store()
        store.forget_failures(_images(tasks))
        stored = {name for name in _images(tasks) if store.find(name)}
        chosen = choose(lambda some: list(self._with_images(some)))
        # A registry's quota of pulls goes to the missing images first.
        if all(isinstance(store.find(name), Path) for name in _images(chosen)):
            store.update(name for name in _images(chosen) if name in stored)
        return list(self._with_images(chosen))

    def image_sizes(self, tasks: Sequence[Task]) -> ImageSizes:
        return self._store().sizes(_images(tasks))

    def _store(self) -> ImageStore:
        assert self.setup.image_cache
        return ImageStore(self.setup.image_cache)

    def _with_images(self, tasks: Sequence[Task]) -> list[BashTask]:
        """Each with the folder of its image, or the reason why it has none."""
        views = list(map(BashTask.of, tasks))
        if not (names := _images(views)):
            return views
        if self._sandbox.kind == "host":
            raise ConfigError(f"sandbox.kind: `host` cannot run the image {names[0]}. Use bubblewrap.")
        store = self._store()
        if self.setup.fetches:
            store.fetch(names)
        found = {name: store.find(name) for name in names}
        return [
            replace(task, excluded=task.excluded or _one_line(folder))
            if isinstance(folder := found.get(task.image or ""), Unusable)
            else replace(task, image_folder=str(folder) if folder else None)
            for task in views
        ]

    def audit(self, tasks: Sequence[Task]) -> list[Task]:
        """Runs each task's tests without a patch, which must leave something to fix, and with its gold."""
        find_interpreter.cache_clear()  # it may have been repaired since this process last looked
        views = self._with_images(tasks)
        audited = [
            task  # an estimate counts it without having seen its image
            if task.image and not (task.image_folder or self.setup.fetches)
            else replace(task, excluded=task.excluded or _one_line(found))
            if isinstance(found, Unusable)
            else replace(task, content_digest=found)
            for task, found in zip(views, self._grader.digests(views), strict=True)
        ]
        runs = {
            position: (task, task.content_digest, "")
            for position, task in enumerate(audited)
            if task.content_digest and not task.excluded
        }
        before = dict(zip(runs, self._grader.test_runs(list(runs.values())), strict=True))
        exclusions = {position: _exclusion(audited[position], tested) for position, tested in before.items()}
        with_gold = {
            position: tested
            for position, tested in before.items()
            if audited[position].gold_patch and not exclusions[position] and isinstance(tested, TestRun)
        }
        fixed = self._grader.gold_runs([audited[position] for position in with_gold], [*with_gold.values()])
        for (position, unfixed), gold in zip(with_gold.items(), fixed, strict=True):
            exclusions[position] = _gold_exclusion(audited[position], gold, unfixed)
        for position, tested in before.items():
            task, excluded = audited[position], exclusions[position]
            # A gold patch that passes shows that the tests lack nothing.
            is_proven = position in with_gold and not excluded
            found = [flag for flag in _flags(task, tested) if not (is_proven and flag in UNTRAINABLE)]
            flags = list(dict.fromkeys([*task.flags, *found]))
            audited[position] = replace(
                task, excluded=excluded, flags=flags, content_digest=_content(task, tested)
            )
        return list(audited)

    def extract(self, reply: str) -> str | None:
        return find_patch(reply)

    def grade(self, attempts: Sequence[tuple[Task, str | None]]) -> list[Outcome]:
        if self.setup.for_reward and attempts:
            raise InputError(
                f"Task '{attempts[0][0].task_id}' is a bash task, which one reply cannot answer."
            )
        return self._grader.grade([(BashTask.of(task), patch) for task, patch in attempts])

    def tools(self, task: Task) -> Sequence[Callable[..., Any]]:
        return [shell_tool(None)]

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[BashSession]:
        if (loop := asyncio.get_running_loop()) not in self._schedulers:
            self._schedulers[loop] = Scheduler()
        scheduler = self._schedulers[loop]
        repository = await scheduler.run(lambda: self._repositories.of(BashTask.of(task)))
        session = BashSession(self._sandbox, repository, scheduler)
        try:
            yield session
        finally:
            await session.close()

    def episode_settings(self) -> object:
        """Leaves out installed packages, as upgrading one should not throw away sampled episodes."""
        settings = self._sandbox.model_dump(mode="json", exclude={"python"})
        return [OBSERVATION_VERSION, settings, find_interpreter(self._sandbox.python).version[:2]]

    def close(self) -> None:
        self._grader.close()
        while self._schedulers:
            self._schedulers.popitem()[1].close()


def _images(tasks: Iterable[Task]) -> list[str]:
    """Not those of the tasks that are excluded whatever their image."""
    views = (
        BashTask.of(task) for task in tasks if not task.excluded or task.excluded.startswith(IMAGE_FAULTS)
    )
    return list(dict.fromkeys(task.image for task in views if task.image))


def _exclusion(task: BashTask, tested: TestRun | Unusable) -> str | None:
    if isinstance(tested, Unusable):
        return _one_line(tested)
    if solves(task, tested, tested):
        return "tests_already_pass: they pass without a patch, so every episode would score 1"
    if not tested.report.had_runner:
        if missing := _NO_RUNNER.search(tested.output):
            place = "its image" if task.image else "`sandbox.python`"
            return f"test_command_not_found: {missing[0].partition(': ')[2]}; see {place}"
        if tested.code == 127 and (missing := _NO_PROGRAM.search(tested.output)):
            return f"test_command_not_found: {missing[1]}"
        # A missing file that is no test may be the one that the agent is asked to write.
        if (stuck := _NO_START.search(tested.output)) and names_tests("".join(stuck.groups(""))):
            return f"test_command_not_found: {stuck[0]}"
    elif tested.code in (0, 4, 5) and set(tested.report.tests.values()) <= {"skipped"}:
        return f"no_tests: the test command ran none, and ended with: {tested.last_line}"
    return None


def _gold_exclusion(task: BashTask, gold: TestRun, before: TestRun) -> str | None:
    if solves(task, gold, before):
        return None
    reasons = [why_unsolved(task, gold, before)]
    if missing := _missing(task, before):
        reasons.append(f"the sandbox lacks {', '.join(missing)}")
    if gold.undone:
        reasons.append(f"its change to the protected {gold.undone} was undone")
    return f"gold_patch_fails: {_one_line('; '.join(reasons))}"


def _flags(task: BashTask, tested: TestRun | Unusable) -> list[str]:
    """A fix may cure these. More often they mean a short time limit or a missing package."""
    if isinstance(tested, Unusable):
        return []
    report, needs, ended = tested.report, tested.needs, tested.ending == "exited"
    kept = not unmet(replace(task, fail_to_pass=[]), report, report)
    found = {
        "tests_hit_limit": not ended,
        "pass_to_pass_fails": ended and report.had_runner and not kept,
        "missing_import": needs.missing_modules(task.question),
        "missing_program": needs.missing_programs(task.question),
        "missing_file": needs.ignored,
        "fail_to_pass_missing": needs.absent_tests,
    }
    return [flag for flag, raised in found.items() if raised]


def _content(task: BashTask, tested: TestRun | Unusable) -> str | None:
    """An agent sees what is missing, so its episodes must not outlast the repair."""
    if isinstance(tested, Unusable):
        return task.content_digest
    missing = _missing(task, tested)
    return digest(task.content_digest, missing) if missing else task.content_digest


def _missing(task: BashTask, tested: TestRun) -> list[str]:
    return [*tested.needs.missing_modules(task.question), *tested.needs.missing_programs(task.question)]


def _one_line(problem: Unusable | str) -> str:
    return " ".join(str(problem).splitlines())
