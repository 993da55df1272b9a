"""Carries a failed job's cause to the terminal, from whichever machine the job ran on."""

import shutil
from contextlib import suppress
from pathlib import Path

from rollmill.core.progress import say
from rollmill.store.layout import Layout

MOST_SHOWN = 3


def note(layout: Layout, job: str, cause: str | None) -> None:
    """A cause of None withdraws that of an earlier attempt."""
    path = _folder(layout) / f"{job}.txt"
    with suppress(OSError):  # the cause may be a full disk, and the job has printed it too
        if cause is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(cause, encoding="utf-8")


def forget(layout: Layout) -> None:
    shutil.rmtree(_folder(layout), ignore_errors=True)


def causes(layout: Layout) -> list[str]:
    """Each distinct one, with the jobs that it stopped."""
    jobs: dict[str, list[str]] = {}
    for path in sorted(_folder(layout).glob("*.txt")):
        jobs.setdefault(path.read_text(encoding="utf-8"), []).append(path.stem)
    return [
        f"{names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''} failed: {cause}"
        for cause, names in list(jobs.items())[:MOST_SHOWN]
    ]


def show(layout: Layout) -> None:
    for cause in (found := causes(layout)):
        say(f"\nrollmill: {cause}")
    if found:
        say(f"Logs are in {_folder(layout).parent}. Finished rows are cached, so the next run resumes.")


def _folder(layout: Layout) -> Path:
    return layout.logs / "failures"
