"""What SLURM says about its partitions and a run's jobs."""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rollmill.core.errors import ConfigError, InfrastructureError, InputError, suggest

PATIENCE_S = 20
DEFAULT_MIN_JOB_AGE_S = 300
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
class JobRequest:
    """What the jobs of one rule ask for."""

    rule: str
    partition: str  # empty for the default; several are separated by commas
    gpus: int
    minutes: int | None


@dataclass(frozen=True)
class JobMemory:
    """How a job that has ended can still be found."""

    seconds: int  # for which `squeue` lists it; 0 is for ever
    has_accounting: bool  # which `sacct` needs


def request(rule: str, resources: Mapping[str, Any]) -> JobRequest | None:
    """None where it cannot be judged: on another cluster, or with a partition that is yet to be computed."""
    partition = str(resources.get("slurm_partition") or "").strip("'\"")
    elsewhere = any(resources.get(key) for key in ("cluster", "clusters", "slurm_cluster"))
    if elsewhere or not re.fullmatch(r"[\w.,-]*", partition):
        return None
    runtime = re.fullmatch(r"(\d+) ?([mhd]?)", str(resources.get("runtime")).strip("'\""))
    minutes = int(runtime[1]) * {"h": 60, "d": 24 * 60}.get(runtime[2], 1) if runtime else None
    gpus = str(resources.get("gpu"))
    return JobRequest(rule, partition, int(gpus) if gpus.isdecimal() else 0, minutes)


def partitions() -> dict[str, Partition]:
    found: dict[str, Partition] = {}
    for marked, limit, resources in _ask("sinfo", "--all", fields=["%P", "%l", "%G"]):
        name = marked.removesuffix("*")
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)*(\d+)", resources)))
        gpus = max(gpus, found[name].gpus if name in found else 0)  # a line for each kind of node
        found[name] = Partition(name, marked != name, gpus, _minutes(limit))
    return found


def job_memory() -> JobMemory:
    settings = dict(re.findall(r"^(\w+) *= (\S+)", _output(["scontrol", "show", "config"]), re.MULTILINE))
    storage = settings.get("AccountingStorageType", "")
    return JobMemory(int(settings.get("MinJobAge", DEFAULT_MIN_JOB_AGE_S)), storage.endswith("slurmdbd"))


def check_requests(requests: Iterable[JobRequest], known: dict[str, Partition]) -> list[str]:
    """Raises for what SLURM would refuse. Returns the doubts that a site's own rules may settle."""
    doubts = []
    for asked in requests:
        key = f"The profile's slurm_partition for `{asked.rule}`"
        names = asked.partition.split(",") if asked.partition else []
        for name in names:
            if name not in known and _is_refused(name):
                raise ConfigError(f"{key} is '{name}', which this cluster lacks. {suggest(name, known)}")
        if not known.keys() >= set(names):
            continue
        chosen = [known[name] for name in names] or [each for each in known.values() if each.is_default]
        if not chosen:
            continue
        listed = ", ".join(each.name for each in chosen)
        if asked.gpus > max(each.gpus for each in chosen):
            able = ", ".join(each.name for each in known.values() if each.gpus >= asked.gpus)
            doubts.append(
                f"`{asked.rule}` needs {asked.gpus} GPU(s) on one node, which partition {listed} lacks. "
                + (f"Set its slurm_partition in the profile to one of: {able}." if able else "So do all.")
            )
        if asked.minutes and all(each.minutes and each.minutes < asked.minutes for each in chosen):
            doubts.append(
                f"`{asked.rule}` asks for {asked.minutes} minutes, more than partition {listed} allows, "
                f"and may wait for ever. Lower its `runtime` to {chosen[0].minutes}."
            )
    return list(dict.fromkeys(doubts))


def refuse_orphans(runs: Collection[str]) -> None:
    """Each earlier run gave all its jobs one name. They outlive it if it is killed."""
    if runs and (alive := [job_id for job_id, _, _ in _jobs(",".join(runs), _UNFINISHED)]):
        raise InputError(
            "An earlier run has SLURM jobs that are still at work on these results. Wait for them, as their "
            f"rows will be reused, or end them with `scancel {' '.join(alive)}`. Then run again."
        )


def endings(run: str) -> Iterator[str]:
    """Of the jobs that SLURM itself ended, which cannot say why. It remembers them for a few minutes."""
    for job_id, state, comment in _jobs(run, _ENDINGS):
        rule = comment.removeprefix("rule_").partition("_wildcards_")[0]
        yield f"SLURM job {job_id} (`{rule}`) {_ENDINGS[state]}."


def _is_refused(partition: str) -> bool:
    """A site may hide a partition from `sinfo`, or take its name as an alias. This submits nothing."""
    answer = _run(["sbatch", "--test-only", f"--partition={partition}", "--wrap=true"])
    return answer.returncode != 0 and "invalid partition" in answer.stderr.lower()


def _jobs(run: str, states: Iterable[str]) -> list[list[str]]:
    return _ask("squeue", f"--name={run}", f"--states={','.join(states)}", fields=["%i", "%T", "%k"])


def _ask(program: str, *options: str, fields: list[str]) -> list[list[str]]:
    table = _output([program, "--noheader", f"--format={'|'.join(fields)}", *options])
    rows = (line.split("|", len(fields) - 1) for line in table.splitlines())
    return [row for row in rows if len(row) == len(fields)]


def _output(command: list[str]) -> str:
    answer = _run(command)
    if answer.returncode:
        reason = answer.stderr.strip().rpartition(": ")[2]
        raise InfrastructureError(f"SLURM's controller cannot be reached: {reason}")
    return answer.stdout


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    # A user's own SINFO_* and SQUEUE_* defaults would hide partitions and jobs.
    own = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))}
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=own)
    except FileNotFoundError:
        raise InfrastructureError(
            f"There is no {command[0]} here. Cluster runs start on a login node."
        ) from None
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"SLURM's controller gave no answer in {PATIENCE_S} s.") from None


def _minutes(limit: str) -> int | None:
    """From `[[days-]hours:]minutes:seconds`. None for `infinite`."""
    if not (parts := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", limit)):
        return None
    days, hours, minutes = (int(part or 0) for part in parts.groups())
    return (days * 24 + hours) * 60 + minutes
