"""How many processes are worth starting."""

import os


def usable_cores() -> int:
    """Under SLURM or `taskset`, those granted rather than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
