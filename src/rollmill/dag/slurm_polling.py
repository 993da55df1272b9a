"""Keeps the SLURM plugin from missing the end of a job.

`squeue` forgets a job `MinJobAge` seconds after it ends, and the plugin then waits for it for ever. The
plugin's pause between two looks grows to 180 s, and it has no setting for that.
"""

import asyncio
import math
from typing import Any

from rollmill.dag.slurm import JobMemory

LOOKS = 3  # while SLURM remembers a job. The plugin turns to `sacct` if its first pause allows fewer


def keep_up(executor: Any, memory: JobMemory) -> None:
    settings = executor.workflow.executor_settings
    first_s = settings.init_seconds_before_status_checks
    if memory.has_accounting and (settings.status_command == "sacct" or memory.seconds < LOOKS * first_s):
        return
    longest_s = memory.seconds / LOOKS or math.inf
    # Without accounting, `sacct` never answers.
    settings.init_seconds_before_status_checks = min(first_s, memory.seconds // LOOKS)

    async def sleep() -> None:
        await asyncio.sleep(min(max(executor.next_seconds_between_status_checks, first_s), longest_s))

    executor.sleep = sleep
