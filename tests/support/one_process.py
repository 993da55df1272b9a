"""Runs Snakemake, and the real script of each job that it starts, in the process of the test.

That spares a start of Python for every job, which is most of what a small run costs. The jobs take turns, and
share their modules with the test. What is about processes, signals or imports needs `Project.snakemake`.
"""

import gc
import os
import runpy
import signal
import sys
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

from snakemake import cli, parser, workflow
from snakemake.cli import parse_args
from snakemake.exceptions import WorkflowError
from snakemake.executors import local
from snakemake.script import PythonScript


def run_snakemake(arguments, env=None):
    """Returns the exit status, and the first exception that ended a job or the Snakefile."""
    errors = []

    def run_script(script, path, edit):
        os.environ.pop("ROLLMILL_PARENT", None)  # else a thread would watch this process for good
        try:
            with patch.object(sys, "path", list(sys.path)):  # the script's first line doubles it
                runpy.run_path(path, run_name="__main__")
        except (SystemExit, Exception) as error:
            errors.append(_cause(error))
            raise WorkflowError(f"{script.rulename} failed: {error!r}") from None

    with ExitStack() as stack:
        stack.enter_context(patch.object(PythonScript, "execute_script", run_script))
        stack.enter_context(patch.object(local.Executor, "run_single_job", _run_at_once))
        stack.enter_context(patch.object(cli, "parse_args", lambda words: _parse_args(tuple(words))))
        stack.enter_context(patch.object(workflow, "parse", _parse_snakefile))
        stack.enter_context(patch.object(sys, "argv", ["snakemake", *arguments]))
        _undo_later(stack)
        os.environ.update(env or {})
        try:
            cli.main(arguments)
        except SystemExit as ending:
            return ending.code, errors[0] if errors else ending.__context__


def _run_at_once(executor, job):
    """On the main thread and outside Snakemake's event loop, as a job has a loop and signals of its own."""
    outcome = Future()
    try:
        outcome.set_result(local.run_wrapper(*executor.job_args_and_prepare(job)))
    except Exception as error:
        outcome.set_exception(error)
    return outcome


@cache
def _parse_args(words):
    return parse_args(list(words))


_translated = {}


def _parse_snakefile(path, workflow, linemap, rulecount):
    """Parsing the same words and rules again for each run would add up."""
    key = Path(path.get_path_or_uri(secret_free=True)).read_text(), rulecount
    if key not in _translated:
        lines = {}
        _translated[key] = parser.parse(path, workflow, linemap=lines, rulecount=rulecount), lines
    translation, lines = _translated[key]
    linemap |= lines
    return translation


def _cause(error):
    """A job prints its error and exits."""
    return error.__context__ or error if isinstance(error, SystemExit) else error


def _undo_later(stack):
    """What Snakemake and the jobs change in a process that they take for their own."""
    stack.enter_context(patch.dict(os.environ))
    stack.enter_context(patch.object(sys, "path", list(sys.path)))
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        stack.callback(signal.signal, number, signal.getsignal(number))
    stack.callback(gc.unfreeze)
