"""Trained weights in the cache, under the key of their inputs. A folder there is always complete."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import InfrastructureError
from rollmill.core.progress import say


@dataclass(frozen=True)
class Workspace:
    """Where one key is trained. It outlives a killed job, so the next one finds the checkpoints."""

    root: Path
    lock: int  # a child that inherits this descriptor keeps other jobs out, even if it outlives this one

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def scratch(self) -> Path:
        """Emptied before each attempt."""
        return self.root / "scratch"

    @property
    def output(self) -> Path:
        return self.scratch / "output"


def cached_weights(cache: Path, key: str, train: Callable[[Workspace], None], *, label: str) -> Path:
    """The folder of `key`. If there is none yet, `train` is called to fill `Workspace.output`."""
    folder = cache.absolute() / "models" / key
    root = folder.with_name(f"{key}.training")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_name(f"{key}.lock"), label) as lock:
            if folder.is_dir():
                say(f"{label}: these weights were trained before and are reused.")
                os.utime(folder)  # pruning goes by last use
            else:
                workspace = Workspace(root, lock)
                if workspace.scratch.exists():
                    shutil.rmtree(workspace.scratch)
                workspace.output.mkdir(parents=True)
                workspace.checkpoints.mkdir(exist_ok=True)
                train(workspace)
                _flush(workspace.output)
                workspace.output.rename(folder)
            shutil.rmtree(root, ignore_errors=True)
    except OSError as error:
        raise InfrastructureError(
            f"{label}: {error}. Any checkpoints in {root} are kept; fix this and run again."
        ) from error
    return folder


def link(path: Path, folder: Path) -> None:
    """Relative, so that it survives moving a results folder that holds its cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        path.unlink()
    try:
        path.symlink_to(os.path.relpath(folder.resolve(), path.parent.resolve()))
    except OSError as error:  # nothing in the workflow reads the link
        say(f"{path} cannot link to the weights ({error.strerror}). They are in {folder}.")


@contextmanager
def _locked(path: Path, label: str) -> Iterator[int]:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"{label}: another job is training the same weights. Waiting for it.")
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # also for whatever a finished command left running


def _flush(folder: Path) -> None:
    """Without this, a power cut after the rename could leave a complete name on empty files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
