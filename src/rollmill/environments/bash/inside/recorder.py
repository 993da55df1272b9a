"""Starts with every Python of a graded run and records what the tests did, which an exit status hides.

Each line of the log is a JSON pair: an event, and the test or runner that it is about. A fact about a test
goes before its name, on a line of its own.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH123

import atexit
import functools
import inspect
import json
import opcode
import os
import re
import sys
import types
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
_owner, _compile = os.getpid(), compile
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
            record("lacks", f"{module}\n{name}")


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


def _describe(test: Any) -> None:
    """Unittest's log names a test by its docstring. Old Pythons pass over one that starts with a newline."""
    for text in (test.shortDescription(), getattr(test, "_testMethodDoc", None)):
        if isinstance(text, str) and text.strip():
            record("alias", f"{text.strip().splitlines()[0].strip()}\n{test.id()}")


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
                _describe(test)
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


def _observe_functions(module: Any) -> Any:
    """For a project's own runner, such as sympy's, which loads a file of tests and calls its functions.

    The patch could change that runner, so only the calls count. Returns the tracer of the module's frame.
    """
    code, path = module.f_code, os.path.realpath(module.f_code.co_filename)
    names = {each.co_name for each in code.co_consts if isinstance(each, types.CodeType)}
    names.intersection_update(_settings["functions"])
    if not names or path not in _settings["scripts"]:
        return None
    file, errors = path[len(_settings["repository"]) :], []
    record("begin", "functions")
    record("end", "functions")
    with open(path, "rb") as source:
        if code != _compile(source.read(), path, "exec", dont_inherit=True, optimize=0):
            record("altered", f"the code of {file}")

    def in_module(frame: Any, event: str, argument: Any) -> Any:
        if event == "exception":
            errors.append(f"{argument[0].__name__}: {argument[1]}")
        elif event == "return":
            if _is_unwinding(frame):
                _record_test("unloadable", file, errors[-1:])
            for name in names:
                test = frame.f_globals.get(name)
                is_lazy = inspect.isgeneratorfunction(test) or inspect.iscoroutinefunction(test)
                if inspect.isfunction(test) and not is_lazy:
                    call = functools.partial(_call_test, f"{file}::{name}", test)
                    # A runner may pass over a function that another file defines.
                    stub = _compile("lambda *a, **k: call(*a, **k)", code.co_filename, "eval")
                    frame.f_globals[name] = functools.wraps(test)(eval(stub, {"call": call}))
        return in_module

    return in_module


def _call_test(_name: str, _test: Any, *arguments: Any, **keywords: Any) -> Any:
    if _runners != ["script"]:
        return _test(*arguments, **keywords)
    _record_test("started", _name)
    if guard.is_stand_in(_test):
        record("doubted", _name)
    tracer = sys.gettrace()
    sys.settrace(None)  # tracing is slow, and a RecursionError would end it
    try:
        result = _test(*arguments, **keywords)
    except BaseException as error:
        kind = type(error).__name__
        outcome = {"Skipped": "skipped", "SkipTest": "skipped", "XFail": "xfailed"}.get(kind, "failed")
        _record_test(outcome, _name, f"{kind}: {error}" if isinstance(error, ImportError) else "")
        if outcome != "failed" and guard.is_forced(error):
            record("forced", _name)
        raise
    finally:
        sys.settrace(tracer)
    _record_test("passed", _name)
    return result


def _is_unwinding(frame: Any) -> bool:
    return not opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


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
            if _is_unwinding(frame) and exits_from_patch[-1:] == [True]:
                record("cut_short", "script")
        return in_script

    def on_call(frame: Any, *_: Any) -> Any:
        caller = frame.f_back
        outermost = caller is None or (script == "-m" and caller.f_globals.get("__name__") == "runpy")
        if frame.f_globals.get("__name__") == "__main__":
            return in_script if outermost else None
        return _observe_functions(frame) if frame.f_code.co_name == "<module>" else None

    script = sys.argv[0]
    is_test = {"-c": _settings["inline"], "-m": _settings["module"]}.get(script)
    if is_test or os.path.realpath(script) in _settings["scripts"]:
        _begin("script")
        atexit.register(record, "end", "script")
        sys.settrace(on_call)


def _await_arguments(frame: Any, *_: Any) -> Any:
    """Before 3.8, Python knows what it is to run only after it has loaded this module."""
    if not hasattr(sys, "argv"):
        return None
    sys.settrace(None)
    _observe_script()
    tracer: Any = sys.gettrace()
    return tracer and tracer(frame)


if _settings:
    record("born", "python")
    atexit.register(record, "died", "python")
    _observe_unittest()
    _observe_stops()
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(_observe_signals)
    if hasattr(sys, "argv"):
        _observe_script()
    else:
        sys.settrace(_await_arguments)
