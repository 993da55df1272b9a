"""Keeps the record of a run while it lasts, and shows it in place of Snakemake's own output.

The next run reads that record, to clear up after one that was killed.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rollmill.core.errors import InfrastructureError
from rollmill.core.progress import JobState, is_due, log, say
from rollmill.dag import JOBS_ARE_WATCHED, slurm
from rollmill.dag.files import Dag
from rollmill.report.status import Status, named_jobs
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout
from rollmill.store.runs import (
    Ending,
    Run,
    StageJobs,
    at_work,
    job_name,
    read_run,
    read_state,
    read_states,
    succeeded,
)
from rollmill.store.secrets import hidden, keep_secrets

LOOK_EVERY_S, SIGN_OF_LIFE_S = 1.0, 15.0
SNAKEMAKE_LOCKS = Path(".snakemake/locks")
FIRST_LINE_AFTER_S = 30
_PREAMBLE = (
    *("Assuming unrestricted", "Building DAG", "Conda environments: ignored", "Group jobs: inactive"),
    *("Provided ", "Rules claiming", "Using profile", "Using shell", "Using workflow specific profile"),
)


def name_of(job: Any) -> str:
    return job_name(job.rule.name, *job.wildcards)


class Hush(logging.Filter):
    """Keeps Snakemake's narration off the terminal. Its log file still gets all of it.

    This is no logger plugin, since `--logger` would displace those that a user's profile names.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self.withheld: list[str] | None = None  # errors, from the first job on
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                handler.addFilter(self)
                self._format = handler.format

    def filter(self, record: logging.LogRecord) -> bool:
        is_trouble = record.levelno >= logging.WARNING
        if self.withheld is None:
            return is_trouble or not (hasattr(record, "event") or str(record.msg).startswith(_PREAMBLE))
        if record.levelno >= logging.ERROR:
            self.withheld.append(self._format(record))
        elif is_trouble:
            log(self._format(record))  # which goes above the live lines
        return False


class Watch:
    def __init__(self, dag: Dag, jobs: Iterable[Any], hush: Hush | None) -> None:
        self._layout, self._hush, root = dag.layout, hush, dag.layout.root
        outputs = {
            name_of(job): [os.path.relpath(path, root) for path in job.output] for job in jobs if job.output
        }
        settings = dag.config.model_dump(mode="json", exclude_unset=True, by_alias=True)
        keep_secrets(settings)
        self.run = Run(hidden(settings), outputs, list(_stages(dag, outputs)))
        for job in outputs:
            self._layout.job_state(job).unlink(missing_ok=True)
        write_json(self._layout.run_record, self.run)
        self._display: Display | None = None
        if hush:
            hush.withheld, os.environ[JOBS_ARE_WATCHED] = [], "1"
            self._display = Display(self.run)
        self._states = read_states(self._layout, self.run)
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._thread.start()
        atexit.register(self._end_unannounced)

    def end(self, ending: Ending) -> dict[str, JobState]:
        self._is_over.set()
        self._thread.join()
        with suppress(OSError):  # the terminal may be gone
            self._look()
            if self._display:
                self._display.close()
        self.run.ending = ending
        self._give_sign_of_life()
        return self._states

    def show_withheld_errors(self) -> None:
        for error in (self._hush and self._hush.withheld) or ():
            log(error)

    def _keep_up(self) -> None:
        while not self._is_over.wait(LOOK_EVERY_S):
            if time.time() - self.run.seen >= SIGN_OF_LIFE_S:
                self._give_sign_of_life()
            if self._display:
                with suppress(OSError):
                    self._look()

    def _look(self) -> None:
        for job in self.run.jobs:
            if succeeded(self._states.get(job)):
                continue
            if state := read_state(self._layout, job):
                self._states[job] = state
            elif not self._layout.job_state(job).exists():  # it is back in the queue
                self._states.pop(job, None)
        if self._display:
            self._display.update(self._states)

    def _give_sign_of_life(self) -> None:
        self.run.seen = time.time()
        with suppress(InfrastructureError):  # a job will say that the disk is full
            write_json(self._layout.run_record, self.run)

    def _end_unannounced(self) -> None:
        """Snakemake calls no handler when it fails itself."""
        if not self.run.ending:
            self.end("failed")
            self.show_withheld_errors()


def _stages(dag: Dag, jobs: dict[str, list[str]]) -> Iterator[StageJobs]:
    """Those that are finished or that this run will work on."""
    shards = [str(index) for index in range(dag.config.shards)]
    for tree in (each.name for each in dag.plan.trees):
        for stage in (each.name for each in dag.config.stages):
            sampling, grading = (
                [job_name(rule, *dag.place(tree, stage, shard)) for shard in shards]
                for rule in ("generate", "grade")
            )
            sampled = all(dag.layout.stage_table(tree, stage, "samples", each).exists() for each in shards)
            if sampled or jobs.keys() & set(sampling):
                yield StageJobs(tree, stage, sampling, grading)


class Display:
    """What is over gets a line for good. What is at work is redrawn on a terminal, and sparse in a log."""

    def __init__(self, run: Run) -> None:
        self._run, self._console = run, Console(stderr=True, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._width = max((len(each.label) for each in run.stages), default=0)
        # Stages that an earlier run finished are no news.
        self._shown = {each.label for each in run.stages if run.jobs.keys().isdisjoint(each.names)}
        self._heard: set[str] = set()
        self._reported = run.started
        if self._console.is_interactive:
            self._live.start()

    def update(self, states: dict[str, JobState]) -> None:
        status, now = Status(self._run, states), time.time()
        for job in self._run.jobs:
            self._pass_on(states[job].said if job in states else [])
        stages = status.stages()
        for line in stages:
            if line.phase == "done" and line.label not in self._shown:
                self._shown.add(line.label)
                self._print(line.text(self._width))
        active = [line.text(self._width) for line in (*stages, *status.other_jobs()) if line.is_active]
        if self._console.is_interactive:
            lines = Text("\n".join([*active, status.headline]), no_wrap=True, overflow="ellipsis")
            self._live.update(lines, refresh=True)
        elif now - self._reported >= FIRST_LINE_AFTER_S and is_due(
            now - self._run.started, now - self._reported
        ):
            self._reported = now
            self._print("\n".join(active or [status.headline]))

    def close(self) -> None:
        if self._console.is_interactive:
            self._live.stop()

    def _pass_on(self, messages: list[str]) -> None:
        """Once, however many jobs say the same."""
        for message in messages:
            if message not in self._heard:
                self._heard.add(message)
                self._print(message)

    def _print(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)


def settle_last_run(layout: Layout) -> None:
    """Its jobs may outlive it, and would buy the samples that the next run is about to."""
    if (run := read_run(layout)) and run.is_alive:
        return
    if run and not run.ending and run.directory == str(Path.cwd()):
        _clear_dead_lock(layout, run)
    if run and run.ending != "finished":
        if layout.slurm_runs.exists():
            with suppress(InfrastructureError):  # without SLURM's word, the jobs' own signs of life count
                slurm.refuse_orphans(layout.slurm_runs.read_text().split())
        if jobs := at_work(read_states(layout, run)):
            say(f"Waiting for the last run's {named_jobs(jobs)}, so that no sample is bought twice.")
        while at_work(read_states(layout, run)):
            time.sleep(LOOK_EVERY_S)
    layout.remove_tables_with_faults()


def _clear_dead_lock(layout: Layout, run: Run) -> None:
    """Snakemake's lock lists a run's files and not its owner, so it outlives a run that is killed."""
    for lock in SNAKEMAKE_LOCKS.glob("*.lock"):
        if any(Path(line).is_relative_to(layout.root) for line in lock.read_text().splitlines()):
            lock.unlink()
    run.ending = "killed"
    write_json(layout.run_record, run)
    say(f"The last run (process {run.pid} on {run.host}) was killed, so its lock is cleared.")
