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

TRIAL_VERSION = 3  # raise it when the same patch could give another `Trial`
RULE = "tests"


class Grader:
    def __init__(self, sandbox: Sandbox, timeout_s: float, cache: Path | None, jobs: int) -> None:
        self._sandbox, self._timeout_s, self._cache, self._jobs = sandbox, timeout_s, cache, max(jobs, 1)
        self._repositories, self._threads = Repositories(), ThreadPoolExecutor(self._jobs, "tests")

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

    def trials(self, runs: Sequence[tuple[Task, str, str]]) -> list[Trial | Unusable]:
        """For each task, repository digest and patch. The empty patch tests the repository as it is."""
        installed = installation_digest(self._sandbox)
        keys = [self._key(*run, installed) for run in runs]
        shelf = RowCache(self._cache, "tests", "bash", Trial) if self._cache else None
        with shelf or nullcontext():
            found: dict[str, Trial | Unusable] = dict(shelf.get(set(keys))) if shelf else {}
            missing = {key: run for key, run in zip(keys, runs, strict=True) if key not in found}
            progress = Progress("tests", len(missing))
            recent: deque[Repository] = deque(maxlen=self._jobs)  # stays loaded for the task's next patch

            def run_one(key: str) -> Trial | Unusable:
                task, _, patch = missing[key]
                try:
                    recent.append(repository := self._repositories.of(task))
                    run = partial(
                        run_trial, task, repository, sandbox=self._sandbox, timeout_s=self._timeout_s
                    )
                    trial = undisturbed(task, run, patch, lambda trial: solves(task, trial, trial))
                except Unusable as problem:
                    return problem
                if shelf:
                    shelf.put(key, trial)
                progress.advance()
                return trial

            found.update(zip(missing, self._in_parallel(run_one, missing), strict=True))
        return [found[key] for key in keys]

    def grade(self, attempts: Sequence[tuple[Task, str | None]]) -> list[Outcome]:
        tasks = [task for task, _ in attempts]
        digests = list(map(_usable, tasks, self.digests(tasks)))
        patches = [_changes(answer) for _, answer in attempts]
        runs = list(zip(tasks, digests, patches, strict=True))
        trials = list(map(_usable, tasks, self.trials(runs)))
        # Only a run that looks like a pass has to be compared with the run without a patch.
        passing = [n for n, task in enumerate(tasks) if patches[n] and solves(task, trials[n], trials[n])]
        before = list(trials)
        for n, trial in zip(passing, self.trials([(tasks[n], digests[n], "") for n in passing]), strict=True):
            before[n] = _usable(tasks[n], trial)
        return list(map(self._outcome, tasks, patches, trials, before))

    def _outcome(self, task: Task, patch: str, trial: Trial, before: Trial) -> Outcome:
        status: Status = "ok"
        correct = solves(task, trial, before)
        if trial.refusal is not None:
            status, feedback = "error", f"The patch does not apply: {trial.refusal[:1000]}"
        elif trial.ending == "timeout":
            status, feedback = "timeout", f"The tests did not finish within {self._timeout_s:g} s."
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
