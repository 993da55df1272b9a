"""What `rollmill run` shows in place of Snakemake's own output."""

import logging
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rollmill.core.progress import JobState, is_due, log
from rollmill.report.status import Status
from rollmill.store.runs import Run

FIRST_LINE_AFTER_S = 30
_PREAMBLE = (
    *("Assuming unrestricted", "Building DAG", "Conda environments: ignored", "Group jobs: inactive"),
    *("Provided ", "Rules claiming", "Using profile", "Using shell", "Using workflow specific profile"),
)


class Hush(logging.Filter):
    """Keeps Snakemake's narration off the terminal. Its log file still gets all of it."""

    def __init__(self) -> None:
        super().__init__()
        self.withheld: list[str] | None = None  # errors, from the first job on
        for handler in logging.getLogger("snakemake.logging").handlers:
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
