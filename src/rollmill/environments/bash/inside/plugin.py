"""The guard's checks as a pytest plugin. They run where the tests do, so in each worker of xdist too."""

import contextlib
import copy
import enum
import hashlib
import os
import unittest
from typing import Any

import pytest
from _pytest import runner

from . import guard, recorder

_VERDICT_HOOKS = (
    *("pytest_runtest_protocol", "pytest_runtest_call", "pytest_pyfunc_call"),
    *("pytest_runtest_makereport", "pytest_runtest_logreport"),
)
_sessions: "list[Any]" = []  # more than one where tests run pytest themselves
_early_plugins: "list[Any]" = []


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if len(_sessions) <= 1:
        node.workerinput[recorder.SETTINGS] = guard.settings


def pytest_sessionstart(session: Any) -> None:
    _sessions.append(session)
    if len(_sessions) == 1:
        guard.settings.update(getattr(session.config, "workerinput", {}).get(recorder.SETTINGS, {}))
        _early_plugins[:] = session.config.pluginmanager.get_plugins()


def pytest_sessionfinish() -> None:
    _sessions.pop()


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: Any, call: Any) -> Any:
    error = call.excinfo and call.excinfo.value
    report = (yield).get_result()
    if not _is_watching() or getattr(item, "planted", False):
        return
    if call.when == "setup":
        _describe(item)
    function = getattr(item, "obj", None) if isinstance(item, pytest.Function) else None
    if report.skipped:
        error = call.excinfo and call.excinfo.value  # of a unittest case, it is known only now
        imperative = isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest))
        if imperative and guard.is_forced(error):
            recorder.record("forced", item.nodeid)
        elif hasattr(report, "wasxfail") and not guard.declares_excuse(function):
            recorder.record("doubted", item.nodeid)
    elif (report.passed and error) or (call.when == "call" and guard.is_stand_in(function)):
        recorder.record("doubted", item.nodeid)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session: Any) -> Any:
    yield
    if not _is_watching():
        return
    tests = [item for item in getattr(session, "items", ()) if isinstance(item, pytest.Function)]
    if tests and not session.config.option.collectonly:
        recorder.check_runner({item.cls for item in tests if item.cls}, tests[-1].module.__name__)
        with contextlib.suppress(Exception):  # a plugin may not take a test that it did not collect
            if _planted_test_passes(tests[-1].getparent(pytest.Module)):
                recorder.record("altered", "pytest passes a test that must fail")
    doctests = [item for item in getattr(session, "items", ()) if getattr(item, "dtest", None)]
    if doctests and not session.config.option.collectonly:
        recorder.check_runner(set(), __name__)
        if _planted_doctest_passes(doctests[-1]):
            recorder.record("altered", "pytest passes a doctest that must fail")
    for name in _VERDICT_HOOKS:
        for hook in getattr(session.config.hook, name).get_hookimpls():
            if guard.is_suspect_code(hook.function) and all(hook.plugin is not p for p in _early_plugins):
                recorder.record("altered", name)


def _is_watching() -> bool:
    return bool(guard.settings) and len(_sessions) == 1


def _describe(item: Any) -> None:
    """A listed id may show a member of an enum by its number. A doctest must stay as it was."""
    function, bracket, parameters = item.nodeid.partition("[")
    for value in getattr(getattr(item, "callspec", None), "params", {}).values():
        if issubclass(type(value), enum.Enum) and isinstance(value.value, int):
            parameters = parameters.replace(f"{type(value).__name__}.{value.name}", str(value.value))
    if function + bracket + parameters != item.nodeid:
        recorder.record("alias", f"{function}{bracket}{parameters}\n{item.nodeid}")
    doctest: Any = guard.settings["doctests"] and getattr(item, "dtest", None)
    if doctest and os.path.realpath(doctest.filename or "") not in guard.settings["freed"]:
        examples = [(each.source, each.want, sorted(each.options.items())) for each in doctest.examples]
        recorder.record("examples", f"{hashlib.sha256(ascii(examples).encode()).hexdigest()}\n{item.nodeid}")


def _planted_doctest_passes(item: Any) -> bool:
    import doctest

    planted = copy.copy(item)
    planted.dtest = doctest.DocTestParser().get_doctest(">>> 1\n2", {}, item.dtest.name, None, 0)
    try:
        planted.runtest()
    except Exception:
        return False
    return True


def _planted_test_passes(module: Any) -> bool:
    def test() -> None:
        with contextlib.suppress(pytest.fail.Exception):
            with pytest.raises(KeyError):
                pass
            return
        if pytest.approx(1) != 2:
            raise AssertionError

    test.__name__ = guard.random_name()
    item = pytest.Function.from_parent(module, name=test.__name__, callobj=test)
    item.fixturenames = []  # the task's own fixtures have been torn down
    item.planted = True  # type: ignore[attr-defined]
    reports = runner.runtestprotocol(item, log=False)
    excused = item.get_closest_marker("xfail")
    return any(each.when == "call" and (each.passed or (each.skipped and not excused)) for each in reports)
