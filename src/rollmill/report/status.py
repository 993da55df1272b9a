"""How far a run is, in lines of plain text."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rollmill.core.errors import FaultyTasksError
from rollmill.core.progress import JobState, duration
from rollmill.report.wording import counted, percent
from rollmill.store.runs import Run, StageJobs, at_work

MOST_CAUSES = 3


@dataclass(frozen=True)
class Line:
    label: str
    phase: str  # waiting, running, sampling, grading, stopped or done
    detail: str = ""

    @property
    def is_active(self) -> bool:
        return self.phase in ("running", "sampling", "grading")

    def text(self, width: int = 0) -> str:
        return f"{self.label:<{width}}  {self.phase:<8}  {self.detail}".rstrip()


def named_jobs(jobs: Mapping[str, JobState]) -> str:
    return ", ".join(f"{name} (process {state.pid} on {state.host})" for name, state in jobs.items())


class Status:
    def __init__(self, run: Run, states: Mapping[str, JobState]) -> None:
        self._run, self._states, self._is_alive = run, states, run.is_alive
        self._orphans = {} if self._is_alive else at_work(states)
        self._now = time.time() if self._is_alive or self._orphans else run.seen

    @property
    def headline(self) -> str:
        run = self._run
        jobs = f"{sum(map(self._is_done, run.jobs)):,} of {counted(len(run.jobs), 'job')} done"
        spent = duration((self._now if self._is_alive else run.seen) - run.started)
        if self._is_alive:
            return f"Running on {run.host} for {spent}, with {jobs}."
        if run.ending == "finished":
            return f"Finished in {spent}, with {jobs}."
        how = "Failed or was stopped" if run.ending == "failed" else "Killed"
        left = f" Still at work: {named_jobs(self._orphans)}." * bool(self._orphans)
        return f"{how} after {spent}, with {jobs}.{left} The same `rollmill run` resumes."

    def stages(self) -> list[Line]:
        return [self._stage(each) for each in self._run.stages]

    def other_jobs(self) -> Iterator[Line]:
        """Those at work that no stage's line covers."""
        covered = {name for each in self._run.stages for name in each.names}
        for name in self._run.jobs:
            if (
                name not in covered
                and (self._is_alive or name in self._orphans)
                and (state := self._states.get(name))
                and not state.ended
            ):
                detail = f"for {duration(self._now - state.started)}"
                if (at := state.position) and at.done < at.total:
                    detail = ", ".join([f"{at.label} {at.done:,}/{at.total:,}", *self._time_left([name])])
                yield Line(name, "running", detail)

    def causes(self) -> list[str]:
        """Each distinct failure, with the jobs that it stopped, and then the faulty tasks."""
        jobs: dict[str, list[str]] = {}
        for name in self._run.jobs:
            if (state := self._states.get(name)) and state.failure is not None and not state.failed_for:
                jobs.setdefault(state.failure, []).append(name)
        return [
            f"{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''} failed: {cause}"
            for cause, names in list(jobs.items())[:MOST_CAUSES]
        ] + ([str(FaultyTasksError(faults))] if (faults := self.faults()) else [])

    def faults(self) -> dict[str, str]:
        """Why each faulty task failed."""
        states = (self._states[name] for name in self._run.jobs if name in self._states)
        return dict(sorted(each for state in states for each in state.faults.items()))

    def _stage(self, jobs: StageJobs) -> Line:
        sampled, graded = self._counts(jobs.sampling, jobs.stage), Counter[str]()
        for sampling, grading in zip(jobs.sampling, jobs.grading, strict=True):
            graded += self._counts([grading if self._is_done(grading) else sampling], jobs.stage)
        if all(map(self._is_done, jobs.names)):
            phase = "done"
        elif not any(name in self._states for name in jobs.sampling):
            return Line(jobs.label, "waiting")
        elif not self._is_alive and self._orphans.keys().isdisjoint(jobs.names):
            phase = "stopped"
        else:
            phase = "grading" if all(map(self._is_done, jobs.sampling)) else "sampling"
        facts = [counted(sampled["reused"] + sampled["drawn"], "row")] if sampled else []
        facts += [f"{sampled['reused']:,} reused"] * bool(sampled["reused"])
        facts += [f"{sampled['cut_off']:,} cut off"] * bool(sampled["cut_off"])
        if sampled["tokens"] and (sampling_s := self._sampling_s(jobs)):
            facts.append(f"{sampled['tokens'] / sampling_s:,.0f} tokens/s")
        if graded["graded"] and not graded["unjudged"]:
            facts.append(f"{percent(graded['right'] / graded['graded'])} right")
        if phase == "grading":
            states = (self._states.get(name) for name in jobs.grading)
            places = [each.position for each in states if each and each.position and not each.ended]
            facts += [f"{at.label} {at.done:,}/{at.total:,}" for at in places if at.done < at.total][:1]
        if phase in ("sampling", "grading"):
            facts += self._time_left(jobs.sampling if phase == "sampling" else jobs.grading)
        return Line(jobs.label, phase, ", ".join(facts))

    def _is_done(self, job: str) -> bool:
        return not self._run.awaits(job, self._states.get(job))

    def _counts(self, jobs: Sequence[str], stage: str) -> Counter[str]:
        own = (self._states[name].counts.get(stage, {}) for name in jobs if name in self._states)
        return sum(map(Counter, own), Counter[str]())

    def _sampling_s(self, jobs: StageJobs) -> float:
        """The time during which at least one of them was drawing this stage's rows."""
        spans = (self._states[name].spans.get(jobs.stage) for name in jobs.sampling if name in self._states)
        total = reached = 0.0
        for start, end in sorted(filter(None, spans)):
            total += max(end - max(start, reached), 0)
            reached = max(reached, end)
        return total

    def _time_left(self, jobs: Sequence[str]) -> list[str]:
        """A job that has not begun is taken to be as large as those that have."""
        open_ = [self._states.get(name) for name in jobs if not self._is_done(name)]
        places = [state.position for state in open_ if state and state.position]
        rate = sum((each.done - each.resumed_at) / max(self._now - each.started, 1) for each in places)
        if not rate:
            return []
        work = sum(each.total for each in places) * len(open_) / len(places)
        left = work - sum(each.done for each in places)
        return [f"about {duration(left / rate)} left"] if left > 0 else []
