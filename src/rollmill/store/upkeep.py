"""Lists and prunes the cache's shelves."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import InputError
from rollmill.store import segments
from rollmill.store.atomic import PARTIAL_SUFFIX
from rollmill.store.cache import LABEL_FILE
from rollmill.store.locks import is_locked

# Pruning deletes folders, so it goes by name and never touches what else shares the cache's folder.
KINDS = ("samples", "episodes", "replies", "executions", "probes", "schemas", "tests", "grades", "models")
TRAINING_SUFFIX, LOCK_SUFFIX = ".training", ".lock"  # beside the folder that the weights will get
USERS_SUFFIX = ".users"  # beside it too: the results folders that have linked to it, one a line
RECORD_NAME = "training.json"
ABANDONED_AFTER_S = 24 * 3600


@dataclass(frozen=True)
class CacheFolder:
    folder: Path
    label: str
    rows: int | None  # None for weights
    size: int
    last_used: float

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    @property
    def in_training(self) -> bool:
        return self.rows is None and is_locked(self.folder.with_suffix(LOCK_SUFFIX))

    def why_needed(self, results: Iterable[Path]) -> str | None:
        """Why weights must stay, whatever their age. `results` are searched besides the listed users."""
        if self.rows is not None or self.folder.suffix == TRAINING_SUFFIX:
            return None
        listing = self.folder.with_suffix(USERS_SUFFIX)
        listed = map(os.fsdecode, listing.read_bytes().splitlines()) if listing.exists() else ()
        for user in (*results, *map(Path, listed)):
            if any(self._is_named_by(path) for path in user.glob("models/*/*")):
                return f"{user} links to these weights"
        is_unlisted = not listing.exists() and (self.folder / RECORD_NAME).exists()
        return "an earlier release trained these weights, and noted no links" if is_unlisted else None

    def _is_named_by(self, path: Path) -> bool:
        """A description also names the weights below an adapter, and needs no support for links."""
        if path.is_symlink():
            return path.resolve() == self.folder.resolve()
        return path.suffix == ".json" and os.fsencode(f'/models/{self.folder.name}"') in path.read_bytes()


def note_user(weights: Path, results: Path) -> None:
    """So that pruning a shared cache finds this results folder, wherever it is."""
    with weights.with_suffix(USERS_SUFFIX).open("ab") as listing:
        listing.write(os.fsencode(f"{results.absolute()}\n"))


def shelves(cache: Path) -> list[CacheFolder]:
    if not cache.is_dir():
        raise InputError(f"There is no cache at {cache}. Name its folder, or the config that uses it.")
    return [
        _shelf(folder) for kind in KINDS for folder in sorted(cache.glob(f"{kind}/[!.]*")) if folder.is_dir()
    ]


def remove(shelf: CacheFolder) -> None:
    shutil.rmtree(shelf.folder)
    shelf.folder.with_name(shelf.folder.name + USERS_SUFFIX).unlink(missing_ok=True)


def tidy(shelf: CacheFolder) -> None:
    """Merges a shelf's files and deletes torn and abandoned ones. No readable row is lost."""
    if shelf.rows is None:
        return
    segments.merge(shelf.folder, set(segments.segments(shelf.folder)))
    for path in shelf.folder.iterdir():
        abandoned = path.suffix == PARTIAL_SUFFIX and path.stat().st_mtime < time.time() - ABANDONED_AFTER_S
        if abandoned or path.suffix == segments.TORN_SUFFIX:
            path.unlink(missing_ok=True)
    os.utime(shelf.folder, (shelf.last_used, shelf.last_used))  # tidying is not a use


def _shelf(folder: Path) -> CacheFolder:
    last_used, label_file = folder.stat().st_mtime, folder / LABEL_FILE
    label = label_file.read_text(encoding="utf-8", errors="replace") if label_file.exists() else ""
    keys = {key for segment in segments.segments(folder) for key in segments.read_keys(segment)}
    stats = list(_file_stats(folder))
    if folder.suffix == TRAINING_SUFFIX:  # a new checkpoint does not touch the folder itself
        label, last_used = "unfinished training", max([last_used, *(stat.st_mtime for stat in stats)])
    return CacheFolder(
        folder=folder,
        label=label,
        rows=None if folder.parent.name == "models" else len(keys),
        size=sum(stat.st_size for stat in stats),
        last_used=last_used,
    )


def _file_stats(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a running job has replaced it
                yield Path(parent, name).lstat()
