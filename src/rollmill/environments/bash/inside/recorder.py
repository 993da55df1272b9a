"""Starts with every Python of a graded run and records what the tests did, which an exit status hides.

Each line of the log is a JSON pair: an event, and the test or runner that it is about.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH123

import atexit
import json
import opcode
import os
import re
import sys
import unittest
from typing import Any

from . import guard

SETTINGS = "ROLLMILL_RECORDER"
IMPORT_FAILURE = re.compile(
    r"(?:Error: No module named|ImportError: cannot import name '\w+' from|could not import) '([\w.]+)'"
)

# Taken out of the environment, so that the programs that tests start are not mistaken for test runners.
_settings = guard.settings
if SETTINGS in os.environ:
    with open(os.environ.pop(SETTINGS)) as _file:
        _settings.update(json.load(_file))
_owner = os.getpid()
_runners: "list[str]" = []
_ran: "list[str]" = []
_cases: "set[type]" = set()
_runs_tests = bool(_settings)  # a worker of xdist gets the settings later, and its parent reports its tests


def record(event: str, name: str) -> None:
    if _settings and os.getpid() == _owner:
        with open(_settings["log"], "a") as log:
            log.write(json.dumps([event, name]) + "\n")


def check_runner(cases: "set[type]", module: str) -> None:
    for name in guard.replaced_parts(cases):
        record("altered", name)
    if guard.planted_test_passes(module):
        record("altered", "unittest passes a test that must fail")


def _record_test(event: str, name: str, complaint: object = "") -> None:
    if _runs_tests:
        record(event, name)
        for module in set(IMPORT_FAILURE.findall(str(complaint))):
            record("lacks", f"{module} {name}")


def _observe_signals(event: str, arguments: Any) -> None:
    if event in ("os.kill", "os.killpg") and abs(arguments[0]) in (0, 1, _owner, os.getpgrp()):
        record("signalled", str(int(arguments[1])))


def _begin(runner: str) -> None:
    if _runners == ["script"]:
        sys.settrace(None)  # the script has handed over to a runner, which reports for itself
    _runners.append(runner)
    _record_test("begin", runner)


def _end() -> None:
    _record_test("end", _runners.pop())


def pytest_sessionstart() -> None:
    _begin("pytest")


def pytest_collectreport(report: Any) -> None:
    if not report.passed and _runners.count("pytest") == 1:
        _record_test("skipped" if report.skipped else "unloadable", report.nodeid, report.longrepr)


def pytest_runtest_logstart(nodeid: str) -> None:
    if _runners.count("pytest") == 1:
        _ran.append(nodeid)
        _record_test("started", nodeid)


def pytest_runtest_logreport(report: Any) -> None:
    if _runners.count("pytest") == 1 and (report.when == "call" or not report.passed):
        outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        _record_test(outcome, report.nodeid, report.longrepr)


def pytest_sessionfinish(session: Any) -> None:
    if _runners.count("pytest") == 1:
        if len(getattr(session, "items", ())) > len(_ran):
            _record_test("cut_short", "pytest")
        _ran.clear()
    _end()


def _question(test: Any, event: str) -> None:
    _cases.add(type(test))
    function = getattr(test, getattr(test, "_testMethodName", ""), None)
    if event == "skipped" and guard.is_forced(sys.exc_info()[1]):
        record("forced", test.id())
    elif (event == "xfailed" and not guard.declares_excuse(function)) or guard.is_stand_in(function):
        record("doubted", test.id())


def _observe_result(method: str, event: str) -> None:
    original = getattr(unittest.TextTestResult, method)

    def observed(result: Any, test: Any, *details: Any) -> Any:
        if (
            _runners.count("unittest") == 1
            and "pytest" not in _runners
            and not isinstance(test, guard.Planted)
        ):
            error = details[-1][1] if details and isinstance(details[-1], tuple) else None
            complaint = f"{type(error).__name__}: {error}" if isinstance(error, ImportError) else ""
            if type(test).__name__ in ("_FailedTest", "ModuleSkipped"):
                name = test._testMethodName
                _record_test("skipped" if event == "skipped" else "unloadable", name, complaint)
            elif type(test).__name__ == "_ErrorHolder":  # a class's or module's set-up
                _record_test("skipped" if event == "skipped" else "unloadable", test.id(), complaint)
            elif method != "addSubTest":
                _record_test(event, test.id(), complaint)
                _question(test, event)
                if event == "passed" and test.shortDescription():
                    record("described", test.shortDescription())
            elif details[-1] is not None:
                _record_test(event, test.id(), complaint)
        return original(result, test, *details)

    setattr(unittest.TextTestResult, method, observed)


def _observe_unittest() -> None:
    run = unittest.TextTestRunner.run

    def observed(runner: Any, test: Any) -> Any:
        if unittest.TextTestResult not in getattr(runner.resultclass, "__mro__", ()):
            return run(runner, test)
        _begin("unittest")
        result = run(runner, test)
        if _cases and "pytest" not in _runners and _runners.count("unittest") == 1:
            check_runner(_cases, min(case.__module__ for case in _cases))
        _end()
        return result

    unittest.TextTestRunner.run = observed  # type: ignore[assignment]
    _observe_result("startTest", "started")
    _observe_result("addSuccess", "passed")
    _observe_result("addSkip", "skipped")
    _observe_result("addExpectedFailure", "xfailed")
    for method in ("addFailure", "addError", "addSubTest"):
        _observe_result(method, "failed")


def _observe_stops() -> None:
    """Unittest passes a test that raises its signal to stop, whoever raised it."""

    def made(error: BaseException, *arguments: Any) -> None:
        if os.path.realpath(sys._getframe(1).f_code.co_filename) in _settings["patched"]:
            record("altered", "unittest's signal to stop")

    unittest.case._ShouldStop.__init__ = made  # type: ignore[attr-defined]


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
                record("cut_short", "script")
        return in_script

    def on_call(frame: Any, *_: Any) -> Any:
        caller = frame.f_back
        outermost = caller is None or (_script == "-m" and caller.f_globals.get("__name__") == "runpy")
        return in_script if outermost and frame.f_globals.get("__name__") == "__main__" else None

    _begin("script")
    atexit.register(record, "end", "script")
    sys.settrace(on_call)


if _settings:
    record("born", "python")
    atexit.register(record, "died", "python")
    _observe_unittest()
    _observe_stops()
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(_observe_signals)
    _script = getattr(sys, "argv", [""])[0]
    _is_test = {"-c": _settings["inline"], "-m": _settings["module"]}.get(_script)
    if _is_test or os.path.realpath(_script) in _settings["scripts"]:
        _observe_script()
