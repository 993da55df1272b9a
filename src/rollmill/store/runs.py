"""The record of the latest run and the states of its jobs, for any machine that shares the folder."""

import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import psutil

from rollmill.core.config import Config, parse_config
from rollmill.core.progress import JobState
from rollmill.store.layout import Layout

Record = TypeVar("Record")
Ending = Literal["finished", "failed", "killed"]

SILENCE_S = 120  # after which a run or a job on another machine is taken for dead


@dataclass(frozen=True)
class StageJobs:
    """The jobs that sample and grade one stage of one tree, a shard each. Stages may share them."""

    tree: str
    stage: str
    sampling: list[str]
    grading: list[str]

    @property
    def label(self) -> str:
        return f"{self.stage} on {self.tree}"

    @property
    def names(self) -> list[str]:
        return [*self.sampling, *self.grading]


@dataclass
class Run:
    settings: dict[str, Any]  # with their secrets hidden
    jobs: dict[str, list[str]]  # those that it has to run, each with its outputs below the results folder
    stages: list[StageJobs]
    directory: str = field(default_factory=os.getcwd)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=time.time)
    seen: float = field(default_factory=time.time)  # when it last gave a sign of life
    ending: Ending | None = None

    @property
    def is_alive(self) -> bool:
        if self.ending:
            return False
        if self.host != socket.gethostname():
            return time.time() - self.seen < SILENCE_S
        return is_running(self.pid)

    def awaits(self, job: str, state: JobState | None) -> bool:
        """A finished run awaits nothing, though `--touch` leaves no states."""
        return self.ending != "finished" and job in self.jobs and not succeeded(state)

    def config(self, output: Path) -> Config:
        """With `output` where the results lie now."""
        return parse_config(self.settings | {"output": str(output)})


def is_running(pid: int) -> bool:
    """A killed process stays a zombie until its parent asks after it."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.AccessDenied)


def at_work(states: Mapping[str, JobState]) -> dict[str, JobState]:
    """The jobs that are alive, whether or not their run is."""
    return {
        name: state
        for name, state in states.items()
        if not state.ended
        and time.time() - state.seen < SILENCE_S
        and (state.host != socket.gethostname() or is_running(state.pid))
    }


def job_name(rule: str, *wildcards: str) -> str:
    return ".".join([rule, *wildcards]).replace("/", ".")


def read_run(layout: Layout) -> Run | None:
    return _read(layout.run_record, Run)


def read_states(layout: Layout, run: Run) -> dict[str, JobState]:
    """Of the jobs that have started, and of the stages' jobs that an earlier run finished."""
    names = [*run.jobs, *(name for each in run.stages for name in each.names)]
    states = ((name, read_state(layout, name)) for name in dict.fromkeys(names))
    return {name: state for name, state in states if state}


def read_state(layout: Layout, job: str) -> JobState | None:
    return _read(layout.job_state(job), JobState)


def succeeded(state: JobState | None) -> bool:
    return bool(state and state.ended and state.failure is None)


def awaited_files(layout: Layout, run: Run) -> set[Path]:
    """What the run has yet to write. A file that lies in such a place is of an earlier run."""
    return {
        layout.root / name
        for job, outputs in run.jobs.items()
        if run.awaits(job, read_state(layout, job))
        for name in outputs
    }


def _read(path: Path, kind: type[Record]) -> Record | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None
