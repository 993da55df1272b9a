"""What SLURM says about its partitions and about a run's jobs."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rollmill.core.errors import ConfigError, InfrastructureError, InputError, suggest

PATIENCE_S = 20
_UNFINISHED = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED")
_ENDINGS = {
    "TIMEOUT": "ran out of time. Raise its `runtime` in the profile, or raise `retries` or `shards`",
    "OUT_OF_MEMORY": "ran out of memory. Raise its `mem_mb` in the profile, or raise `shards`",
}


@dataclass(frozen=True)
class Partition:
    name: str
    is_default: bool
    gpus: int  # on its best node
    minutes: int | None  # the longest job that it takes

    def __str__(self) -> str:
        facts = ["default"] * self.is_default + [f"{self.gpus} GPUs a node"] * bool(self.gpus)
        return f"{self.name} ({', '.join(facts)})" if facts else self.name


@dataclass(frozen=True)
class Request:
    """What the jobs of one rule ask for."""

    rule: str
    partition: str  # empty for the default; several are separated by commas
    gpus: int
    minutes: int | None


def partitions() -> dict[str, Partition]:
    found: dict[str, Partition] = {}
    for marked, limit, resources in _ask("sinfo", "--all", fields=["%P", "%l", "%G"]):
        name = marked.removesuffix("*")
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)", resources)))
        gpus = max(gpus, found[name].gpus if name in found else 0)  # a line for each kind of node
        found[name] = Partition(name, marked != name, gpus, _minutes(limit))
    return found


def check_requests(requests: Iterable[Request], known: dict[str, Partition]) -> list[str]:
    """Raises for what SLURM would refuse. Returns the doubts that a site's own rules may settle."""
    doubts = []
    for request in requests:
        key = f"The profile's slurm_partition for `{request.rule}`"
        names = request.partition.split(",") if request.partition else []
        for name in names:
            if name not in known:
                raise ConfigError(f"{key} is '{name}', which this cluster lacks. {suggest(name, known)}")
        chosen = [known[name] for name in names] or [each for each in known.values() if each.is_default]
        if not chosen:
            continue
        listed = ", ".join(each.name for each in chosen)
        if request.gpus > max(each.gpus for each in chosen):
            able = ", ".join(each.name for each in known.values() if each.gpus >= request.gpus)
            doubts.append(
                f"`{request.rule}` needs {request.gpus} GPU(s) on one node, which partition {listed} lacks. "
                + (f"Set its slurm_partition in the profile to one of: {able}." if able else "So do all.")
            )
        if request.minutes and all(each.minutes and each.minutes < request.minutes for each in chosen):
            doubts.append(
                f"`{request.rule}` asks for {request.minutes} minutes, more than partition {listed} allows, "
                f"and may wait for ever. Lower its `runtime` to {chosen[0].minutes}."
            )
    return list(dict.fromkeys(doubts))


def refuse_orphans(run: str) -> None:
    """`run` is the name that an earlier run gave all its jobs. They outlive it if it is killed."""
    if alive := [job_id for job_id, _, _ in _jobs(run, _UNFINISHED)]:
        raise InputError(
            "An earlier run has SLURM jobs that are still at work on these results. Wait for them, as their "
            f"rows will be reused, or end them with `scancel {' '.join(alive)}`. Then run again."
        )


def endings(run: str) -> Iterator[str]:
    """Of the jobs that SLURM itself ended, which cannot say why. It remembers them for a few minutes."""
    for job_id, state, comment in _jobs(run, _ENDINGS):
        rule = comment.removeprefix("rule_").partition("_wildcards_")[0]
        yield f"SLURM job {job_id} (`{rule}`) {_ENDINGS[state]}."


def _jobs(run: str, states: Iterable[str]) -> list[list[str]]:
    return _ask("squeue", f"--name={run}", f"--states={','.join(states)}", fields=["%i", "%T", "%k"])


def _ask(program: str, *options: str, fields: list[str]) -> list[list[str]]:
    command = [program, "--noheader", f"--format={'|'.join(fields)}", *options]
    # A user's own SINFO_* and SQUEUE_* defaults would hide partitions and jobs.
    own = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=own)
    except FileNotFoundError:
        raise InfrastructureError(
            f"There is no {program} here. Cluster runs start on a login node."
        ) from None
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"SLURM's controller gave no answer in {PATIENCE_S} s.") from None
    if answer.returncode:
        reason = answer.stderr.strip().rpartition(": ")[2]
        raise InfrastructureError(f"SLURM's controller cannot be reached: {reason}")
    rows = (line.split("|", len(fields) - 1) for line in answer.stdout.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def _minutes(limit: str) -> int | None:
    """From `[[days-]hours:]minutes:seconds`. None for `infinite`."""
    if not (parts := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)):
        return None
    days, hours, minutes = (int(part or 0) for part in parts.groups())
    return (days * 24 + hours) * 60 + minutes
