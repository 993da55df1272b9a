"""A job's side of a run.

It hands a script what it needs of Snakemake. What the job says, how far it is and why it failed go to files
that the run's other processes read.
"""

import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

from rollmill.core.config import Config, parse_config
from rollmill.core.errors import (
    FaultyTasksError,
    InfrastructureError,
    InputError,
    InstallationError,
    PromptError,
    RollmillError,
    UserCodeError,
)
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.core.progress import JobState, begin_job, log
from rollmill.core.resources import set_requested_mb
from rollmill.dag import JOBS_ARE_WATCHED, OFF_GPUS, PARENT
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout
from rollmill.store.runs import is_running, job_name

if TYPE_CHECKING:
    from rollmill.rollout.shard import Shard

# Modules and rows hold few cycles, and the default would scan them again and again. Only scripts import this.
gc.set_threshold(100_000)

SHARE_EVERY_S, LOOK_EVERY_S = 1.0, 0.1


@dataclass(frozen=True)
class Job:
    config: Config
    values: dict[str, Any]  # wildcards and params
    threads: int
    input: dict[str, Path]  # the single files that the rule names
    output: dict[str, Path]
    is_off_gpus: bool

    @property
    def stage(self) -> str:
        return str(self.values["stage"])

    @property
    def stages(self) -> list[str]:
        return list(self.values["stages"])

    @property
    def model(self) -> str:
        return str(self.values["model"])

    @property
    def round(self) -> Round:
        return Plan(self.config).round(self.values["round"])

    @property
    def tree(self) -> RolloutSet:
        return Plan(self.config).tree(self.values["tree"])

    @property
    def shard(self) -> "Shard":
        from rollmill.rollout.shard import Shard

        return Shard(self.config, self.tree, int(self.values["shard"]))


@contextmanager
def running(snakemake: Any) -> Iterator[Job]:
    """Logs the job, shares its state and reports its failure."""
    _keep_pandas_out()
    config, wildcards = parse_config(snakemake.config), dict(snakemake.wildcards.items())
    per_cpu_mb = snakemake.resources.get("mem_mb_per_cpu")  # which SLURM's plugin prefers
    set_requested_mb(per_cpu_mb * snakemake.threads if per_cpu_mb else snakemake.resources.get("mem_mb"))
    name = job_name(snakemake.rule, *wildcards.values())
    with _reporting(Layout(config.output), name, [Path(each) for each in snakemake.log]):
        values = dict(snakemake.params.items()) | wildcards
        files = _named(snakemake.input), _named(snakemake.output)
        job = Job(config, values, snakemake.threads, *files, bool(snakemake.resources.get(OFF_GPUS)))
        _check_outputs(job, snakemake.rule, snakemake.output)
        yield job
    gc.freeze()  # else Python would search every object for cycles on its way out


def _keep_pandas_out() -> None:
    """pyarrow imports it for its first array, in a third of a short job's time. It asks again if it must."""
    if "pyarrow" in sys.modules and "pandas" not in sys.modules:
        sys.meta_path.insert(0, refusal := _NoPandas())
        sys.modules["pyarrow"].array([])
        sys.meta_path.remove(refusal)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _named(files: Any) -> dict[str, Path]:
    return {name: Path(file) for name, file in files.items() if isinstance(file, str)}


def _check_outputs(job: Job, rule: str, declared: Iterable[str]) -> None:
    """A script is handed its named outputs. The others lie under `output`, where later jobs look for them."""
    for path in map(Path, declared):
        if path not in job.output.values() and not path.absolute().is_relative_to(
            job.config.output.absolute()
        ):
            raise InputError(
                f"Rule {rule} declares the output {path}, which its job does not write. It writes under "
                f"{job.config.output}: to move the results, change `output` in the config."
            )


@contextmanager
def _reporting(layout: Layout, job: str, attempt_logs: Sequence[Path]) -> Iterator[None]:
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
