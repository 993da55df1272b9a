"""The pauses between two looks at the queue, for each way that a cluster remembers its jobs."""

import asyncio
from types import SimpleNamespace

import pytest

from rollmill.dag.patches import keep_up
from rollmill.dag.slurm import JobMemory


@pytest.mark.parametrize(
    ("seconds", "has_accounting", "pauses", "asks_sacct"),
    [
        (30, False, [10, 10], False),
        (180, True, [10, 60], False),
        (3600, False, [10, 180], False),
        (0, False, [10, 180], False),
        (6, False, [2, 2], False),
        (6, True, [10, 180], True),
    ],
)
def test_no_job_is_forgotten_between_two_looks(monkeypatch, seconds, has_accounting, pauses, asks_sacct):
    slept = []

    async def sleep(duration):
        slept.append(duration)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    settings = SimpleNamespace(init_seconds_before_status_checks=10, status_command="squeue")
    executor = SimpleNamespace(next_seconds_between_status_checks=10)
    executor.sleep = lambda: sleep(executor.next_seconds_between_status_checks)
    keep_up(executor, settings, JobMemory(seconds, has_accounting))
    for wanted in (settings.init_seconds_before_status_checks, 180):  # the plugin's first and longest
        executor.next_seconds_between_status_checks = wanted
        asyncio.run(executor.sleep())
    assert slept == pauses
    assert (seconds < 3 * settings.init_seconds_before_status_checks) == asks_sacct
