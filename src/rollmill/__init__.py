"""Sample a tree of rollouts, grade it by execution, and turn it into training data."""

# Before pyarrow, which would load the system's C++ library, though conda's SQLite needs conda's newer one.
import sqlite3  # noqa: F401

# Every job and SQL worker imports this file, so the names below load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rollmill.api import read_tasks, run
    from rollmill.environments.base import Environment, Session, Step
    from rollmill.environments.bash.sandbox import run_in_sandbox
    from rollmill.environments.bash.unit_tests import run_tests
    from rollmill.environments.numbers import find_number
    from rollmill.environments.sql.extraction import extract_sql
    from rollmill.online import Online
    from rollmill.reward import TaskRewarder, load_tasks

__all__ = [
    "Environment",
    "Online",
    "Session",
    "Step",
    "TaskRewarder",
    "extract_sql",
    "find_number",
    "load_tasks",
    "read_tasks",
    "run",
    "run_in_sandbox",
    "run_tests",
]

_HOMES = {
    "Environment": "environments.base",
    "Online": "online",
    "Session": "environments.base",
    "Step": "environments.base",
    "TaskRewarder": "reward",
    "extract_sql": "environments.sql.extraction",
    "find_number": "environments.numbers",
    "load_tasks": "reward",
    "read_tasks": "api",
    "run": "api",
    "run_in_sandbox": "environments.bash.sandbox",
    "run_tests": "environments.bash.unit_tests",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollmill' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"rollmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
