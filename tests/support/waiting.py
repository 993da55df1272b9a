"""Waiting for another process to get somewhere."""

import time

import pyarrow.parquet as pq


def wait_until(condition, give_up_after_s=300):
    deadline = time.monotonic() + give_up_after_s
    while not (met := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return met


def cached_rows(project):
    try:
        return sum(
            pq.read_metadata(path).num_rows for path in project.results.glob("cache/samples/*/*.parquet")
        )
    except FileNotFoundError:  # its writer is merging
        return cached_rows(project)
