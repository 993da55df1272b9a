"""Leases, so that the jobs on one machine do not crowd onto one GPU.

A lease is a file that its holder keeps locked, so none outlives its job.
"""

import asyncio
import os
import re
import subprocess
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rollmill.core.errors import InfrastructureError
from rollmill.core.progress import say
from rollmill.store.locks import locked, try_lock

if TYPE_CHECKING:  # `make gpu-check` imports this file on machines that may lack pydantic
    from rollmill.core.config.models import Model

SHARED_CAPACITY = 0.95  # each process needs some memory beyond its share
POLL_S = 0.1


@dataclass(frozen=True)
class Lease:
    devices: list[str]  # as CUDA_VISIBLE_DEVICES names them
    descriptor: int  # a child that inherits this keeps the lease alive

    @asynccontextmanager
    async def turn_to_start(self) -> AsyncIterator[None]:
        """vLLM sizes its cache from the free memory, so two that load at once on one GPU can both fail."""
        with ExitStack() as turns:
            for device in sorted(self.devices):
                turn = turns.enter_context((_folder() / f"{_file_name(device)}.start").open("a"))
                while not try_lock(turn):
                    await asyncio.sleep(POLL_S)
            yield


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices: list[str] = []
        for device in map(str.strip, listed.split(",")):
            if not re.fullmatch(r"\d+|(GPU|MIG)-\S+", device):
                break  # as CUDA does at "-1", "NoDevFiles" or an empty entry
            devices.append(device)
        return list(dict.fromkeys(devices))
    return query_gpus("index")


def query_gpus(fields: str) -> list[str]:
    """A line from nvidia-smi for each GPU of this machine, or none."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in listed.splitlines() if line.strip()]


def place_on_gpus(models: Sequence["Model"]) -> list[list[int]]:
    """The GPUs, counted from 0, of each model that one job holds. Models share a GPU where they fit."""
    taken: list[float] = []
    places: dict[int, list[int]] = {}
    for position, model in sorted(enumerate(models), key=lambda each: -each[1].gpu_memory_share):
        share, count = model.gpu_memory_share, model.job_gpus
        fitting = [gpu for gpu, used in enumerate(taken) if used + share <= SHARED_CAPACITY + 1e-9]
        places[position] = [*fitting, *range(len(taken), len(taken) + count)][:count]
        taken += [0.0] * sum(gpu >= len(taken) for gpu in places[position])
        for gpu in places[position]:
            taken[gpu] += share
    return [places[position] for position in range(len(models))]


@asynccontextmanager
async def lease_gpus(count: int, share: float, held: Lease | None = None) -> AsyncIterator[Lease]:
    """Unless some are `held`, waits until `count` visible GPUs each have `share` of their memory free."""
    if held:
        yield held
        return
    visible = visible_gpus() if count else []
    if len(visible) < count:
        raise InfrastructureError(f"The model needs {count} GPU(s), and this job sees {len(visible)}.")
    path = _folder() / f"{uuid.uuid4().hex}.lease"
    with ExitStack() as kept:
        kept.callback(path.unlink, missing_ok=True)
        waited = False
        while True:
            with locked(_folder() / "ledger"):
                taken = _taken_shares()
                free = [
                    gpu for gpu in visible if not taken[gpu] or taken[gpu] + share <= SHARED_CAPACITY + 1e-9
                ]
                if len(free) >= count:
                    devices = sorted(free, key=lambda gpu: taken[gpu])[:count]
                    file = kept.enter_context(path.open("x"))
                    try_lock(file)  # others look only while they hold the ledger
                    print(share, *devices, file=file, flush=True)
                    break
            if not waited:
                say(f"Waiting for {count} of the GPUs {', '.join(visible)}, which other jobs hold.")
            waited = True
            await asyncio.sleep(POLL_S)
        yield Lease(devices, file.fileno())


def _folder() -> Path:
    """Not under TMPDIR, which may differ between the jobs of one machine."""
    root = Path(os.environ.get("ROLLMILL_LEASE_DIR") or f"/tmp/rollmill-gpus-{os.getuid()}")
    # SLURM numbers each allocation's GPUs from 0, so the same name may mean different devices.
    job = os.environ.get("SLURM_JOB_ID") if "CUDA_VISIBLE_DEVICES" in os.environ else None
    folder = root / f"slurm-{job}" if job else root
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "ledger").touch()
    except OSError as error:
        raise InfrastructureError(
            f"Cannot keep GPU leases in {folder}: {error.strerror}. Set ROLLMILL_LEASE_DIR to a local folder."
        ) from None
    return folder


def _taken_shares() -> defaultdict[str, float]:
    taken: defaultdict[str, float] = defaultdict(float)
    for path in _folder().glob("*.lease"):
        with suppress(FileNotFoundError), path.open() as file:
            if try_lock(file):
                path.unlink()
                continue
            share, *devices = file.read().split()
            for device in devices:
                taken[device] += float(share)
    return taken


def _file_name(device: str) -> str:
    return device.replace("/", "_")
