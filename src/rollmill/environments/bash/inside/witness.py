"""Starts with every Python of a graded run and records what the tests did, which an exit status hides.

Each line of the log is a JSON pair: an event, and the test or runner that it is about.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH123

import atexit
import json
import opcode
import os
import sys
import unittest
from typing import Any

SETTINGS = "ROLLMILL_WITNESS"

# Taken out of the environment, so that the programs that tests start are not mistaken for test runners.
_settings: "dict[str, Any]" = {}
if SETTINGS in os.environ:
    with open(os.environ.pop(SETTINGS)) as _file:
        _settings = json.load(_file)
_owner = os.getpid()
_runners: "list[str]" = []
_ran: "list[str]" = []


def _record(event: str, name: str) -> None:
    if _settings and os.getpid() == _owner:
        with open(_settings["log"], "a") as log:
            log.write(json.dumps([event, name]) + "\n")


def _begin(runner: str) -> None:
    if _runners == ["script"]:
        sys.settrace(None)  # the script has handed over to a runner, which reports for itself
    _runners.append(runner)
    _record("begin", runner)


def _end() -> None:
    _record("end", _runners.pop())


def pytest_sessionstart() -> None:
    _begin("pytest")


def pytest_collectreport(report: Any) -> None:
    if not report.passed and _runners.count("pytest") == 1:
        _record("skipped" if report.skipped else "unloadable", report.nodeid)


def pytest_runtest_logstart(nodeid: str) -> None:
    if _runners.count("pytest") == 1:
        _ran.append(nodeid)
        _record("started", nodeid)


def pytest_runtest_logreport(report: Any) -> None:
    if _runners.count("pytest") == 1 and (report.when == "call" or not report.passed):
        _record(
            "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome, report.nodeid
        )


def pytest_sessionfinish(session: Any) -> None:
    if _runners.count("pytest") == 1:
        if len(getattr(session, "items", ())) > len(_ran):
            _record("cut_short", "pytest")
        _ran.clear()
    _end()


def _observe_result(method: str, event: str) -> None:
    original = getattr(unittest.TextTestResult, method)

    def observed(result: Any, test: Any, *details: Any) -> Any:
        if _runners.count("unittest") == 1 and "pytest" not in _runners:
            if type(test).__name__ in ("_FailedTest", "ModuleSkipped"):
                _record("skipped" if event == "skipped" else "unloadable", test.id().rpartition(".")[2])
            elif type(test).__name__ == "_ErrorHolder":  # a class's or module's set-up
                _record("skipped" if event == "skipped" else "unloadable", test.id())
            elif method != "addSubTest":
                _record(event, test.id())
                if event == "passed" and test.shortDescription():
                    _record("described", test.shortDescription())
            elif details[-1] is not None:
                _record(event, test.id())
        return original(result, test, *details)

    setattr(unittest.TextTestResult, method, observed)


def _observe_unittest() -> None:
    run = unittest.TextTestRunner.run

    def observed(runner: Any, test: Any) -> Any:
        if unittest.TextTestResult not in getattr(runner.resultclass, "__mro__", ()):
            return run(runner, test)
        _begin("unittest")
        result = run(runner, test)
        _end()
        return result

    unittest.TextTestRunner.run = observed  # type: ignore[assignment]
    _observe_result("startTest", "started")
    _observe_result("addSuccess", "passed")
    _observe_result("addSkip", "skipped")
    _observe_result("addExpectedFailure", "xfailed")
    for method in ("addFailure", "addError", "addSubTest"):
        _observe_result(method, "failed")


def _observe_script() -> None:
    """A script of bare assertions reports nothing, so what counts is that patched code did not end it."""
    exits_from_patch = []

    def in_script(frame: Any, event: str, argument: Any) -> Any:
        if event == "exception":
            kind, _, origin = argument
            while origin and origin.tb_next:
                origin = origin.tb_next
            source = os.path.realpath(origin.tb_frame.f_code.co_filename) if origin else ""
            exits_from_patch.append(issubclass(kind, SystemExit) and source in _settings["patched"])
        elif event == "return":
            sys.settrace(None)
            unwinding = not opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
            if unwinding and exits_from_patch[-1:] == [True]:
                _record("cut_short", "script")
        return in_script

    def on_call(frame: Any, *_: Any) -> Any:
        caller = frame.f_back
        outermost = caller is None or (_script == "-m" and caller.f_globals.get("__name__") == "runpy")
        return in_script if outermost and frame.f_globals.get("__name__") == "__main__" else None

    _begin("script")
    atexit.register(_record, "end", "script")
    sys.settrace(on_call)


if _settings:
    _observe_unittest()
    _script = getattr(sys, "argv", [""])[0]
    _is_test = {"-c": _settings["inline"], "-m": _settings["module"]}.get(_script)
    if _is_test or os.path.realpath(_script) in _settings["scripts"]:
        _observe_script()
