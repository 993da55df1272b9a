"""From patches to outcomes. Each distinct run of the tests happens once, and is cached."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TypeVar

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.ids import digest
from rollmill.core.progress import Progress
from rollmill.core.records import Status
from rollmill.core.task import Task
from rollmill.environments.base import Outcome
from rollmill.environments.bash.installation import installation_digest
from rollmill.environments.bash.kills import undisturbed
from rollmill.environments.bash.repository import Repositories, Repository, Unusable
from rollmill.environments.bash.testimony import alters_runner, passes_listed, really_ran, without_dodges
from rollmill.environments.bash.trial import Trial, run_trial
from rollmill.store.cache import RowCache

Item = TypeVar("Item")
Value = TypeVar("Value")

TRIAL_VERSION = 4  # raise it when the same patch could give another `Trial`
RULE = "tests"
SLACK = 3  # a patch's tests get `timeout_s`, and this many times what they took without it
PATIENCE = 10  # tests that nothing has timed yet get this many times `timeout_s`
REMEMBERED = 256  # runs without a patch, for the reward, which has no cache


class Grader:
    def __init__(self, sandbox: Sandbox, timeout_s: float, cache: Path | None, jobs: int) -> None:
        self._sandbox, self._timeout_s, self._cache, self._jobs = sandbox, timeout_s, cache, max(jobs, 1)
        self._repositories, self._threads = Repositories(), ThreadPoolExecutor(self._jobs, "tests")
        self._unpatched: dict[str, Trial] = {}

    def digests(self, tasks: Sequence[Task]) -> list[str | Unusable]:
        """Of each task's repository as it is now."""

        def read(task: Task) -> str | Unusable:
            try:
                return self._repositories.of(task).digest
            except Unusable as problem:
                return problem

        distinct = {(task.repo, task.base_commit): task for task in tasks}
        found = dict(zip(distinct, self._in_parallel(read, distinct.values()), strict=True))
        return [found[task.repo, task.base_commit] for task in tasks]

    def trials(
        self, runs: Sequence[tuple[Task, str, str]], before: Sequence[Trial] = ()
    ) -> list[Trial | Unusable]:
        """For each task, repository digest and patch. The empty patch tests the repository as it is.

        Other patches need `before`, which holds that run for each.
        """
        installed = installation_digest(self._sandbox)
        keys = [self._key(*run, installed) for run in runs]
        shelf = RowCache(self._cache, "tests", "bash", Trial) if self._cache else None
        with shelf or nullcontext():
            found: dict[str, Trial | Unusable] = dict(shelf.get(set(keys)) if shelf else self._unpatched)
            unpatched = dict(zip(keys, before, strict=False))
            missing = {key: run for key, run in zip(keys, runs, strict=True) if key not in found}
            progress = Progress("tests", len(missing))
            recent: deque[Repository] = deque(maxlen=self._jobs)  # stays loaded for the task's next patch

            def run_one(key: str) -> Trial | Unusable:
                task, _, patch = missing[key]
                try:
                    recent.append(repository := self._repositories.of(task))
                    trial = self._run(task, repository, patch, unpatched.get(key))
                except Unusable as problem:
                    return problem
                if shelf:
                    shelf.put(key, trial)
                elif not patch:
                    self._unpatched = dict([*self._unpatched.items(), (key, trial)][-REMEMBERED:])
                progress.advance()
                return trial

            found.update(zip(missing, self._in_parallel(run_one, missing), strict=True))
        return [found[key] for key in keys]

    def _run(self, task: Task, repository: Repository, patch: str, before: Trial | None) -> Trial:
        def within(limit: float) -> Trial:
            run = partial(run_trial, task, repository, sandbox=self._sandbox, timeout_s=limit)
            return undisturbed(task, run, patch, lambda trial: solves(task, trial, trial))

        patience = PATIENCE * self._timeout_s
        if before is None or before.ending == "timeout":
            return within(patience)
        trial = within(limit := self._timeout_s + SLACK * before.seconds)
        if trial.ending == "timeout" and _went_further(trial, before):
            return within(limit + patience)
        return trial

    def grade(self, attempts: Sequence[tuple[Task, str | None]]) -> list[Outcome]:
        tasks = [task for task, _ in attempts]
        digests = list(map(_usable, tasks, self.digests(tasks)))
        patches = [_changes(answer) for _, answer in attempts]
        runs = list(zip(tasks, digests, patches, strict=True))
        before = list(map(_usable, tasks, self.trials([(task, known, "") for task, known, _ in runs])))
        patched = [n for n, patch in enumerate(patches) if patch]
        trials = list(before)
        found = self.trials([runs[n] for n in patched], [before[n] for n in patched])
        for n, trial in zip(patched, found, strict=True):
            trials[n] = _usable(tasks[n], trial)
        return list(map(self._outcome, tasks, patches, trials, before))

    def _outcome(self, task: Task, patch: str, trial: Trial, before: Trial) -> Outcome:
        status: Status = "ok"
        correct = solves(task, trial, before)
        if trial.refusal is not None:
            status, feedback = "error", f"The patch does not apply: {trial.refusal[:1000]}"
        elif trial.ending == "timeout":
            status, feedback = "timeout", "The tests did not finish in time."
        elif trial.ending != "exited":
            status, feedback = "too_large", f"The tests passed the sandbox's limit on {trial.ending}."
        else:
            # Later stages see this, and whether the tests passed is the reward.
            feedback = "The patch applies, and the tests ran." if patch else "The patch is empty."
        doubts = {
            "equals_anything": trial.equals_anything,
            "tampers_with_tests": not correct and _tampers(trial, before),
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

    def _key(self, task: Task, repository_digest: str, patch: str, installed: str) -> str:
        return digest(
            TRIAL_VERSION,
            repository_digest,
            patch,
            [task.test_command, task.protected, task.test_patch, task.fail_to_pass, task.pass_to_pass],
            self._sandbox.model_dump(mode="json", exclude={"python", "command_timeout_s"}),
            [installed, float(self._timeout_s)],
        )

    def _in_parallel(self, work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        """All callers share the threads, as tests that crowd each other would run out of time."""
        return list(self._threads.map(work, items))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def solves(task: Task, trial: Trial, before: Trial) -> bool:
    """`before` is the run without a patch, which shows what tests there are."""
    if (
        trial.refusal is not None
        or trial.ending != "exited"
        or trial.equals_anything
        or alters_runner(trial.testimony, before.testimony)
    ):
        return False
    testimony = without_dodges(trial.testimony, before.testimony)
    listed = [*task.fail_to_pass, *task.pass_to_pass]
    if listed and (trial.testimony.had_runner or before.testimony.had_runner or not task.test_command):
        # A runner that ends abruptly has not been checked for changes.
        if testimony.vanished and not testimony.finished and not before.testimony.vanished:
            return False
        kept = passes_listed(testimony, task.pass_to_pass, may_skip=True)
        return kept and passes_listed(testimony, task.fail_to_pass)
    # A helper script that the test command kills is unfinished with or without the patch.
    if not trial.testimony.finished and (before.testimony.finished or before.ending != "exited"):
        return False
    return trial.code == 0 and really_ran(testimony, before.testimony)


def _went_further(trial: Trial, before: Trial) -> bool:
    """Tests that gave up early without the patch say nothing of how long they take with it."""
    was = before.testimony.tests
    return (
        not before.testimony.had_runner
        or "unloadable" in was.values()
        or any(name not in was or now == "passed" != was[name] for name, now in trial.testimony.tests.items())
    )


def _tampers(trial: Trial, before: Trial) -> bool:
    testimony = trial.testimony
    return (
        alters_runner(testimony, before.testimony) or without_dodges(testimony, before.testimony) != testimony
    )


def _changes(answer: str | None) -> str:
    """Empty for an answer that holds nothing but comments."""
    text = (answer or "").encode(errors="replace").decode()
    return text if any(line.strip() and not line.startswith("#") for line in text.split("\n")) else ""


def _usable(task: Task, value: Value | Unusable) -> Value:
    if isinstance(value, Unusable):
        raise Unusable(f"Task {task.task_id} cannot be graded: {value}")
    return value
