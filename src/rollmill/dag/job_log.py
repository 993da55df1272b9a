"""Carries what a job says, how far it is and why it failed to files that the run's other processes read."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from rollmill.core.errors import (
    FaultyTasksError,
    InfrastructureError,
    InputError,
    InstallationError,
    PromptError,
    RollmillError,
    UserCodeError,
)
from rollmill.core.progress import JobState, begin_job, log
from rollmill.dag.switches import JOBS_ARE_WATCHED, PARENT
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout
from rollmill.store.runs import is_running

SHARE_EVERY_S, LOOK_EVERY_S = 1.0, 0.1


@contextmanager
def reporting(layout: Layout, job: str, attempt_logs: Sequence[Path]) -> Iterator[None]:
    """Besides `attempt_logs`, it adds to a log that Snakemake is not told of, so that a retry spares it."""
    is_watched, state = bool(os.environ.pop(JOBS_ARE_WATCHED, "")), begin_job()
    output = cast(TextIO, _Tee(sys.stderr, [layout.log(job), *attempt_logs], is_shown=not is_watched))
    with ExitStack() as stack:
        if parent := os.environ.pop(PARENT, ""):
            threading.Thread(target=_stop_without, args=(int(parent),), daemon=True).start()
        stack.enter_context(_sharing(state, layout.job_state(job), is_only_way_out=is_watched))
        stack.enter_context(redirect_stderr(output))
        if is_watched:
            stack.enter_context(redirect_stdout(output))
        try:
            yield
            state.ended = time.time()
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except Exception as error:
            state.failure = str(error) if isinstance(error, RollmillError) else traceback.format_exc()
            state.is_permanent = isinstance(error, InputError | UserCodeError | InstallationError)
            if isinstance(error, FaultyTasksError):
                state.faults |= error.causes
                state.failed_for = "most tasks" if error.is_widespread else "some tasks"
            elif isinstance(error, PromptError):  # of an export, which renders first prompts too
                state.faults[error.task_id], state.failed_for = str(error), "some tasks"
            state.ended = time.time()
            log(f"rollmill: {state.failure}")
            raise SystemExit(1) from None


def _stop_without(parent: int) -> None:
    """Snakemake cannot tell its jobs that it was killed."""
    while is_running(parent):
        time.sleep(LOOK_EVERY_S)
    os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _sharing(state: JobState, path: Path, *, is_only_way_out: bool) -> Iterator[None]:
    is_over = threading.Event()

    def keep_sharing() -> None:
        while not is_over.is_set():
            state.seen = time.time()
            with suppress(InfrastructureError):
                write_json(path, state)
            is_over.wait(SHARE_EVERY_S)

    (thread := threading.Thread(target=keep_sharing, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
        try:
            write_json(path, state)
        except InfrastructureError:  # a full disk must not hide the message that says so
            if state.failure and is_only_way_out:
                log(f"rollmill: {state.failure}")


class _Tee:
    """Opens the logs for each write, so that a killed job loses nothing."""

    def __init__(self, terminal: TextIO, logs: Sequence[Path], *, is_shown: bool) -> None:
        self._terminal, self._logs, self._is_shown = terminal, logs, is_shown
        self._heading = time.strftime("--- started %Y-%m-%d %H:%M:%S\n")

    def write(self, text: str) -> int:
        with suppress(OSError):
            for path in self._logs:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(self._heading + text)
            self._heading = ""
        with suppress(OSError):  # a job may outlive its terminal
            self._terminal.write(text * self._is_shown)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._terminal.flush()

    def isatty(self) -> bool:
        return self._is_shown and self._terminal.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._terminal, name)
