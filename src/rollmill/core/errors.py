"""Failures that a user can act on. Anything else is a bug and keeps its traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RollmillError(Exception):
    """Its message names the cause and, where one is known, the fix."""


class InputError(RollmillError, ValueError):
    """A file or argument that the user supplied cannot be used."""


class ConfigError(InputError):
    """The configuration is wrong. The message starts with the key."""


class UserCodeError(RollmillError):
    """A user's environment raised, hung or gave no score. Never a zero."""


class InfrastructureError(RollmillError, RuntimeError):
    """A server, disk or process failed. Never a score and never cached."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown name."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "None is defined."


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except RollmillError as error:
        print(f"rollmill: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
