"""Failures that a user can act on. Anything else is a bug and keeps its traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

# The packages whose private parts rollmill relies on. pyproject.toml pins the same ranges.
TESTED_RANGES = {
    "torch": ">=2.13,<2.14",
    "trl": ">=1.20,<1.21",
}
MANY_FAULTS = 10  # from which on a run stops, if they are most of the tasks tried
MOST_NAMED = 50  # faulty tasks in one message


class RollmillError(Exception):
    """Its message names the cause and, where one is known, the fix."""


class InputError(RollmillError, ValueError):
    """A file or argument that the user supplied cannot be used."""


class ConfigError(InputError):
    """The configuration is wrong. The message starts with the key."""


class TaskFault(RollmillError):
    """Met in the work on one task, so the others may be sound. Never a zero."""


class UserCodeError(TaskFault):
    """A user's environment raised, hung or gave no score."""


class AskError(UserCodeError):
    """A model that an environment asked gave no reply that could be used."""


class PromptError(ConfigError, TaskFault):
    """A template failed on one task."""

    task_id = ""


class InfrastructureError(RollmillError, RuntimeError):
    """A server, disk or process failed. Never a score and never cached."""


class RefusedPromptError(InfrastructureError, TaskFault):
    """A server that is up would not answer one request."""


class FaultyTasksError(UserCodeError, InfrastructureError):
    """Tasks with their causes, which may be of either kind. `is_widespread`: they are most of a job's."""

    def __init__(self, causes: Mapping[str, str], is_widespread: bool = False) -> None:
        super().__init__(dict(causes), is_widespread)
        self.causes, self.is_widespread = dict(causes), is_widespread

    def __str__(self) -> str:
        count = len(self.causes)
        lines = [f"{count:,} {'task' if count == 1 else 'tasks'} failed:"]
        lines += [f"  {task_id}: {cause}" for task_id, cause in self.causes.items()][:MOST_NAMED]
        return "\n".join(lines + [f"  and {count - MOST_NAMED:,} more"] * (count > MOST_NAMED))


class InstallationError(InfrastructureError):
    """An installed package cannot do what is asked, so another attempt would fail too."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown name."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "None is defined."


def require_private(package: str, owner: object, *names: str) -> None:
    """Overriding or setting an attribute that a package has dropped would silently do nothing."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise InstallationError(
            f"The installed {package} has no `{missing[0]}`, which rollmill relies on. "
            f"Install a tested version: pip install '{package}{TESTED_RANGES[package]}'"
        )


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except RollmillError as error:
        print(f"rollmill: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
