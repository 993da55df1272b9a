"""Tells tests that were killed from outside, which say nothing of a patch, from tests that a patch killed.

No process learns who sent it SIGKILL. But a patch does the same again, and does nothing once it is left out.
"""

import re
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rollmill.core.errors import InfrastructureError
from rollmill.core.task import Task
from rollmill.environments.bash.trial import Trial

RUNS = 3
_CODES = {
    128 + each for each in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
}
_SHELL_REPORT = re.compile(r"(?:^|\d +|\] )(?:Killed|Terminated|Hangup)\b", re.M)
# What Python, xdist, Go and make say of a child that was killed.
_CHILD_REPORT = re.compile(
    r"SIG(?:KILL|TERM)|KeyboardInterrupt|crashed while running|signal: (?:killed|terminated)|Error 1(?:37|43)"
    r"|(?<![\w.])-(?:9|15) [=!]= 0|0 [=!]= -(?:9|15)\b"
)


def undisturbed(
    task: Task, run: Callable[[str], Trial], patch: str, passes: Callable[[Trial], bool]
) -> Trial:
    """A run of the patch that nothing outside ended. `run` takes a patch."""
    short_of_memory = 0
    for attempt in range(1, RUNS + 1):
        earlier = _kills_for_memory()
        trial = run(patch)
        starved = _kills_for_memory() > earlier
        # In a pipe, a Python that is killed before its tests begin leaves an exit status of 0.
        sound = trial.kills or trial.testimony.had_runner or not trial.testimony.vanished
        if trial.ending != "exited" or (sound and passes(trial)):
            return trial
        if not _was_killed(trial) and (attempt > 1 or not (starved or _may_have_lost_a_process(trial))):
            return trial
        short_of_memory += starved
    if short_of_memory == RUNS:
        raise InfrastructureError(
            f"The kernel killed the tests of task {task.task_id} {RUNS} times for lack of memory. "
            "Give the job more memory or fewer cores, or lower `sandbox.memory_mb`."
        )
    control = run("") if patch else trial
    if _was_killed(control) and not (control.kills or control.testimony.signalled):
        raise InfrastructureError(
            f"The tests of task {task.task_id} were killed {RUNS} times in a row, even without a patch. "
            "Stop what kills them, and run again. If they kill themselves, remove the task."
        )
    return trial


def _was_killed(trial: Trial) -> bool:
    reported = (trial.testimony.vanished or trial.code != 0) and _SHELL_REPORT.search(trial.output)
    return trial.ending == "exited" and (trial.code in _CODES or bool(reported and not _ran_through(trial)))


def _ran_through(trial: Trial) -> bool:
    return trial.testimony.had_runner and trial.testimony.finished


def _may_have_lost_a_process(trial: Trial) -> bool:
    """Enough to run the tests once more, though a patch or a test can give the same signs."""
    return trial.testimony.vanished or any(
        each.search(trial.output) for each in (_SHELL_REPORT, _CHILD_REPORT)
    )


def _kills_for_memory() -> int:
    """On this machine since it started, those for a control group's limit included."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(count[1])
    return 0
