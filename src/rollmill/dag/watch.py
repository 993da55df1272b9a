"""Keeps the record of a run while it lasts, and its display if it has one."""

import atexit
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollmill.core.errors import InfrastructureError
from rollmill.core.progress import JobState, log, say
from rollmill.dag import slurm
from rollmill.dag.files import Dag
from rollmill.dag.switches import JOBS_ARE_WATCHED
from rollmill.report.status import named_jobs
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

if TYPE_CHECKING:
    from rollmill.dag.display import Display, Hush

LOOK_EVERY_S, SIGN_OF_LIFE_S = 1.0, 15.0
SNAKEMAKE_LOCKS = Path(".snakemake/locks")


def name_of(job: Any) -> str:
    return job_name(job.rule.name, *job.wildcards)


def members_of(job: Any) -> list[Any]:
    return list(job) if job.is_group() else [job]


class Watch:
    def __init__(self, dag: Dag, jobs: Iterable[Any], hush: "Hush | None") -> None:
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
            from rollmill.dag import display

            hush.withheld, os.environ[JOBS_ARE_WATCHED] = [], "1"
            self._display = display.Display(self.run)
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
            if not succeeded(self._states.get(job)) and (state := read_state(self._layout, job)):
                self._states[job] = state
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
