"""From patches to outcomes. Each distinct run of the tests happens once, and is cached."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from rollmill.core.config.environments import Sandbox
from rollmill.core.ids import digest
from rollmill.core.progress import Progress
from rollmill.core.records import Status
from rollmill.environments.base import Outcome
from rollmill.environments.bash.bubblewrap import installation_digest
from rollmill.environments.bash.image import Unusable
from rollmill.environments.bash.repository import Repositories, Repository
from rollmill.environments.bash.task import BashTask
from rollmill.environments.bash.test_report import alters_runner, really_ran, unmet, without_dodges
from rollmill.environments.bash.test_run import TestRun, run_tests, undisturbed
from rollmill.store.cache import RowCache

Item = TypeVar("Item")
Value = TypeVar("Value")

TEST_RUN_VERSION = 5  # raise it when the same patch could give another `TestRun`
RULE = "tests"
SLACK = 3  # a patch's tests get `timeout_s`, and this many times what they took without it
PATIENCE = 10  # tests that nothing has timed yet get this many times `timeout_s`
REMEMBERED = 256  # runs without a patch, for the reward, which has no cache


class PatchGrader:
    def __init__(self, sandbox: Sandbox, timeout_s: float, cache: Path | None, jobs: int) -> None:
        self._sandbox, self._timeout_s, self._cache, self._jobs = sandbox, timeout_s, cache, max(jobs, 1)
        self._repositories, self._threads = Repositories(), ThreadPoolExecutor(self._jobs, "tests")
        self._unpatched: dict[str, TestRun] = {}

    def digests(self, tasks: Sequence[BashTask]) -> list[str | Unusable]:
        """Of each task's repository as it is now."""

        def read(task: BashTask) -> str | Unusable:
            try:
                return self._repositories.of(task).digest
            except Unusable as problem:
                return problem

        distinct = {task.start: task for task in tasks}
        found = dict(zip(distinct, self._in_parallel(read, distinct.values()), strict=True))
        return [found[task.start] for task in tasks]

    def test_runs(
        self, runs: Sequence[tuple[BashTask, str, str]], before: Sequence[TestRun] = ()
    ) -> list[TestRun | Unusable]:
        """For each task, repository digest and patch. The empty patch tests the repository as it is.

        Other patches need `before`, which holds that run for each.
        """
        installed = "" if all(task.image for task, *_ in runs) else installation_digest(self._sandbox)
        keys = [self._key(*run, installed) for run in runs]
        cache = RowCache(self._cache, "tests", "bash", TestRun) if self._cache else None
        with cache or nullcontext():
            found: dict[str, TestRun | Unusable] = dict(cache.get(set(keys)) if cache else self._unpatched)
            unpatched = dict(zip(keys, before, strict=False))
            missing = {key: run for key, run in zip(keys, runs, strict=True) if key not in found}
            progress = Progress("tests", len(missing))
            recent: deque[Repository] = deque(maxlen=self._jobs)  # stays loaded for the task's next patch

            def run_one(key: str) -> TestRun | Unusable:
                task, _, patch = missing[key]
                try:
                    recent.append(repository := self._repositories.of(task))
                    tested = self._run(task, repository, patch, unpatched.get(key))
                except Unusable as problem:
                    return problem
                if cache:
                    cache.put(key, tested)
                elif not patch:
                    self._unpatched = dict([*self._unpatched.items(), (key, tested)][-REMEMBERED:])
                progress.advance()
                return tested

            found.update(zip(missing, self._in_parallel(run_one, missing), strict=True))
        return [found[key] for key in keys]

    def gold_runs(self, tasks: Sequence[BashTask], before: Sequence[TestRun]) -> list[TestRun]:
        """For audited tasks that have a gold patch. That of a branch, as in SWE-smith, made the bug."""

        def fix(task: BashTask) -> tuple[BashTask, str, str]:
            patch = task.gold_patch or ""
            undoing = (
                self._repositories.of(task).undoing(patch) if task.is_on_branch or task.bug_patch else None
            )
            return task, task.content_digest or "", undoing or patch

        return list(map(_usable, tasks, self.test_runs(self._in_parallel(fix, tasks), before)))

    def _run(self, task: BashTask, repository: Repository, patch: str, before: TestRun | None) -> TestRun:
        def within(limit: float) -> TestRun:
            run = partial(run_tests, task, repository, sandbox=self._sandbox, timeout_s=limit)
            return undisturbed(
                f"task {task.task_id}", run, patch, lambda tested: solves(task, tested, tested)
            )

        patience = PATIENCE * self._timeout_s
        if before is None or before.ending == "timeout":
            return within(patience)
        tested = within(limit := self._timeout_s + SLACK * before.seconds)
        if tested.ending == "timeout" and _went_further(tested, before):
            return within(limit + patience)
        return tested

    def grade(self, attempts: Sequence[tuple[BashTask, str | None]]) -> list[Outcome]:
        tasks = [task for task, _ in attempts]
        digests = list(map(_usable, tasks, self.digests(tasks)))
        patches = [_changes(answer) for _, answer in attempts]
        runs = list(zip(tasks, digests, patches, strict=True))
        before = list(map(_usable, tasks, self.test_runs([(task, known, "") for task, known, _ in runs])))
        patched = [n for n, patch in enumerate(patches) if patch]
        test_runs = list(before)
        found = self.test_runs([runs[n] for n in patched], [before[n] for n in patched])
        for n, tested in zip(patched, found, strict=True):
            test_runs[n] = _usable(tasks[n], tested)
        return list(map(self._outcome, tasks, patches, test_runs, before))

    def _outcome(self, task: BashTask, patch: str, tested: TestRun, before: TestRun) -> Outcome:
        status: Status = "ok"
        correct = solves(task, tested, before)
        if tested.refusal is not None:
            status, feedback = "error", f"The patch does not apply: {tested.refusal[:1000]}"
        elif tested.ending == "timeout":
            status, feedback = "timeout", "The tests did not finish in time."
        elif tested.ending != "exited":
            status, feedback = "too_large", f"The tests passed the sandbox's limit on {tested.ending}."
        else:
            # Later stages see this, and whether the tests passed is the reward.
            feedback = "The patch applies, and the tests ran." if patch else "The patch is empty."
        doubts = {
            "equals_anything": tested.equals_anything,
            "tampers_with_tests": not correct and _tampers(tested, before),
        }
        return Outcome(
            status=status,
            reward=float(correct),
            correct=correct,
            feedback=feedback,
            error=None if status == "ok" else feedback,
            result_digest=digest(patch) if patch and status == "ok" else None,
            rule=RULE,
            flags=tuple(flag for flag, raised in doubts.items() if raised),
        )

    def _key(self, task: BashTask, repository_digest: str, patch: str, installed: str) -> str:
        return digest(
            TEST_RUN_VERSION,
            repository_digest,
            patch,
            [task.test_command, task.protected, task.test_patch, task.fail_to_pass, task.pass_to_pass],
            self._sandbox.model_dump(mode="json", exclude={"python", "command_timeout_s"}),
            ["" if task.image else installed, float(self._timeout_s)],
        )

    def _in_parallel(self, work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """All callers share the threads, as tests that crowd each other would run out of time."""
        return list(self._threads.map(work, items))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def solves(task: BashTask, tested: TestRun, before: TestRun) -> bool:
    """`before` is the run without a patch, which shows what tests there are."""
    if (
        tested.refusal is not None
        or tested.ending != "exited"
        or tested.equals_anything
        or alters_runner(tested.report, before.report)
    ):
        return False
    report = without_dodges(tested.report, before.report)
    if _is_judged_by_list(task, tested, before):
        # A runner that ends abruptly has not been checked for changes.
        if report.vanished and not report.finished and not before.report.vanished:
            return False
        return not unmet(task, report, before.report)
    # A helper script that the test command kills is unfinished with or without the patch.
    if not tested.report.finished and (before.report.finished or before.ending != "exited"):
        return False
    return tested.code == 0 and really_ran(report, before.report)


def why_unsolved(task: BashTask, tested: TestRun, before: TestRun) -> str:
    """For the user alone, as it names hidden tests."""
    if tested.refusal is not None:
        return f"it does not apply: {tested.refusal[:300]}"
    if tested.ending == "timeout":
        return "its tests do not finish in time; see `grading.timeout_s`"
    if tested.ending != "exited":
        return f"its tests pass the sandbox's limit on {tested.ending}"
    if tested.equals_anything:
        return "it adds an object that equals anything"
    if _tampers(tested, before):
        return "it changes how tests are run or judged"
    report = tested.report
    if report.tests and _is_judged_by_list(task, tested, before):
        wrong = unmet(task, report, before.report)
    else:
        wrong = {name: now for name, now in report.tests.items() if now in ("failed", "unloadable")}
    if not wrong:
        return f"its tests end with: {tested.last_line}"
    name, outcome = next(iter(wrong.items()))
    return f"{len(wrong):,} of its tests {'does' if len(wrong) == 1 else 'do'} not pass: {name} ({outcome})"


def _is_judged_by_list(task: BashTask, tested: TestRun, before: TestRun) -> bool:
    is_watched = tested.report.had_runner or before.report.had_runner
    return bool(task.listed_tests) and (is_watched or not task.test_command)


def _went_further(tested: TestRun, before: TestRun) -> bool:
    """Tests that gave up early without the patch say nothing of how long they take with it."""
    was = before.report.tests
    return (
        not before.report.had_runner
        or "unloadable" in was.values()
        or any(name not in was or now == "passed" != was[name] for name, now in tested.report.tests.items())
    )


def _tampers(tested: TestRun, before: TestRun) -> bool:
    report = tested.report
    return alters_runner(report, before.report) or without_dodges(report, before.report) != report


def _changes(answer: str | None) -> str:
    """Empty for an answer that holds nothing but comments."""
    text = (answer or "").encode(errors="replace").decode()
    return text if any(line.strip() and not line.startswith("#") for line in text.split("\n")) else ""


def _usable(task: BashTask, value: Value | Unusable) -> Value:
    if isinstance(value, Unusable):
        raise Unusable(f"Task {task.task_id} cannot be graded: {value}")
    return value
