"""Trained weights in the cache, under the key of their inputs. A folder there is always complete."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import InfrastructureError
from rollmill.core.progress import say
from rollmill.store.locks import locked
from rollmill.store.upkeep import LOCK_SUFFIX, TRAINING_SUFFIX, USERS_SUFFIX, note_user


@dataclass(frozen=True)
class TrainingFolder:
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


def cached_weights(
    cache: Path, key: str, train: Callable[[TrainingFolder], None], *, label: str, user: Path | None = None
) -> Path:
    """The folder of `key`. If there is none yet, `train` is called to fill `Workspace.output`.

    `user` is the results folder that will link to it.
    """
    folder = cache.absolute() / "models" / key
    root = folder.with_suffix(TRAINING_SUFFIX)
    waiting = f"{label}: another job is training the same weights. Waiting for it."
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(LOCK_SUFFIX), lambda: say(waiting)) as lock:
            if is_known := folder.is_dir():
                say(f"{label}: these weights were trained before and are reused.")
                os.utime(folder)  # pruning goes by last use
            else:
                workspace = TrainingFolder(root, lock)
                if workspace.scratch.exists():
                    shutil.rmtree(workspace.scratch)
                workspace.output.mkdir(parents=True)
                workspace.checkpoints.mkdir(exist_ok=True)
                train(workspace)
                _flush(workspace.output)
                workspace.output.rename(folder)
            if user and (
                not is_known or folder.with_suffix(USERS_SUFFIX).exists()
            ):  # else it would lack some
                note_user(folder, user)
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


def _flush(folder: Path) -> None:
    """Without this, a power cut after the rename could leave a complete name on empty files."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def latest_checkpoint(folder: Path) -> Path | None:
    """Where a run resumes. Removes any that a kill cut short, which transformers would pick and fail on."""
    whole = {}
    for checkpoint in folder.glob("checkpoint-*"):
        try:
            # The trainer writes this file last.
            whole[json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]] = checkpoint
        except (FileNotFoundError, ValueError):
            shutil.rmtree(checkpoint)
    return whole[max(whole)] if whole else None
