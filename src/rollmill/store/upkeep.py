"""Lists and prunes the cache's shelves."""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import InputError
from rollmill.store import segments
from rollmill.store.atomic import PARTIAL_SUFFIX
from rollmill.store.cache import LABEL_FILE

# Pruning deletes folders, so it goes by name and never touches what else shares the cache's folder.
KINDS = ("samples", "episodes", "executions", "tests", "models")
ABANDONED_AFTER_S = 24 * 3600


@dataclass(frozen=True)
class Shelf:
    folder: Path
    label: str
    rows: int | None  # None for weights
    size: int
    last_used: float

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"


def shelves(cache: Path) -> list[Shelf]:
    if not cache.is_dir():
        raise InputError(f"There is no cache at {cache}. Name its folder, or the config that uses it.")
    return [
        _shelf(folder) for kind in KINDS for folder in sorted(cache.glob(f"{kind}/[!.]*")) if folder.is_dir()
    ]


def remove(shelf: Shelf) -> None:
    shutil.rmtree(shelf.folder)


def tidy(shelf: Shelf) -> None:
    """Merges a shelf's files and deletes torn and abandoned ones. No readable row is lost."""
    if shelf.rows is None:
        return
    segments.merge(shelf.folder, set(segments.segments(shelf.folder)))
    for path in shelf.folder.iterdir():
        abandoned = path.suffix == PARTIAL_SUFFIX and path.stat().st_mtime < time.time() - ABANDONED_AFTER_S
        if abandoned or path.suffix == segments.TORN_SUFFIX:
            path.unlink(missing_ok=True)
    os.utime(shelf.folder, (shelf.last_used, shelf.last_used))  # tidying is not a use


def _shelf(folder: Path) -> Shelf:
    last_used, label = folder.stat().st_mtime, folder / LABEL_FILE
    keys = {key for segment in segments.segments(folder) for key in segments.read_keys(segment)}
    return Shelf(
        folder=folder,
        label=label.read_text(encoding="utf-8", errors="replace") if label.exists() else "",
        rows=None if folder.parent.name == "models" else len(keys),
        size=sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        last_used=last_used,
    )
