"""The cores and the memory that this process may use."""

import os


def usable_cores() -> int:
    """Under SLURM or `taskset`, those granted rather than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_requested_mb: float | None = None


def set_requested_mb(megabytes: float | None) -> None:
    global _requested_mb
    _requested_mb = megabytes


def requested_mb() -> float | None:
    """None outside a workflow's job, and for a job that asked for no amount."""
    return _requested_mb
