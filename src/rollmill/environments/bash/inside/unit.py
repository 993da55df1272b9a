"""Runs one file of tests on one file of code, under the recorder.

The tests run as a script that sees the code's names. Then the tests that it only defines are run.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH100, PTH107, PTH123

import ast
import builtins
import collections
import contextlib
import itertools
import linecache
import os
import re
import reprlib
import sys
import traceback
import types
import unittest
from typing import Any, Callable  # noqa: UP035

from . import guard, recorder

CODE, TESTS, TOKEN = "solution", "test_solution", "token"
READY = "ready for the code"
MOST_PROBED = 1000  # items of one value
MOST_FOREIGN = 100  # probed values of one class that is not the code's, as tests may make millions
_SCALARS = (int, float, str, bytes, bool, type(None))
_CONTAINERS: Any = (list, tuple, set, frozenset, dict, collections.deque)
# No honest value equals both of a pair.
_UNEQUAL = [
    (True, False),
    (73, 9042),
    (0.37, 904.1),
    ("qz", "zq"),
    ([73], [94]),
    ((73,), (94,)),
    ({7: 3}, {}),
]
_AGREEMENTS: "list[Callable[[Any, Any], object]]" = [
    lambda item, other: item == other,
    lambda item, other: abs(item - other) < 1e-9,
    lambda item, other: abs(item - other) <= 1e-9,
]
_WILDCARD = re.compile(r"ANY|approx|patch|__eq__|.*[mM]ock.*")


class Tests:
    """Made before the code is loaded, so that whatever fails here is the tests' own fault."""

    def __init__(self) -> None:
        self.path = os.path.abspath(f"{TESTS}.py")
        with open(self.path, "r+", encoding="utf-8-sig") as file:
            source = file.read()
            file.truncate(0)  # the code could look up the answers
        linecache.cache[self.path] = (
            len(source),
            None,
            [f"{each}\n" for each in source.split("\n")],
            self.path,
        )
        tree = ast.parse(source, self.path)
        self.names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        fields = ("id", "attr", "name", "module")
        self.words = {getattr(node, each, None) or "" for node in ast.walk(tree) for each in fields}
        has_wildcards = any(map(_WILDCARD.fullmatch, self.words))
        self.probe = _Probe(is_strict=not (has_wildcards or any(map(_keeps_comparison, ast.walk(tree)))))
        self.defined: list[Any] = [node for node in tree.body if self._is_test(node)]
        if not (self.defined or self._checks(tree.body)):
            raise ValueError(
                "they check nothing. If they define a function such as `check`, add a call of it"
            )
        self.needs_pytest = "pytest" in self.names or not all(map(_is_for_unittest, self.defined))
        if self.needs_pytest:
            __import__("pytest")
        for node in tree.body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for name in {getattr(node, "module", None) or each.name for each in node.names} - {CODE}:
                    __import__(name)
        self.code = compile(ast.fix_missing_locations(_Watched().visit(tree)), self.path, "exec")

    def _is_test(self, node: Any) -> bool:
        if isinstance(node, ast.ClassDef):
            has_tests = any(getattr(each, "name", "").startswith("test") for each in node.body)
            return (has_tests or node.name.startswith("Test")) and bool(node.bases or node.name[:4] == "Test")
        is_function = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        return is_function and node.name.startswith("test") and node.name not in self.names

    def _checks(self, body: "list[Any]") -> bool:
        """False where all assertions are in what is never called, so that any code would pass."""
        unused = [each for each in body if hasattr(each, "name") and each.name not in self.names]
        idle = {type(node) for each in unused for node in ast.walk(each)}
        run = {type(node) for each in body if each not in unused for node in ast.walk(each)}
        return bool(run & {ast.Assert, ast.Raise}) or (ast.Call in run and ast.Assert not in idle)

    def pass_on_code(self) -> bool:
        before = self._library_functions()
        sys.modules["__main__"] = types.ModuleType("__main__")
        given = {name: value for name, value in vars(__import__(CODE)).items() if not name.startswith("__")}
        self.offered, after = set(given), self._library_functions()
        if any(after.get(place) is not function for place, function in before.items()):
            recorder.record("altered", "what the tests rely on")
            return False
        module = sys.modules["__main__"] = sys.modules[TESTS] = types.ModuleType("__main__")
        # The code's own `abs` must not judge it, but the function under test may be called `sum`.
        if self.names.intersection([CODE, *given]).difference(vars(builtins)):
            given = {name: value for name, value in given.items() if name not in vars(builtins)}
        vars(module).update(given, __file__=self.path, __honest__=self.probe, __left__=_left, __got__=_got)
        try:
            exec(self.code, vars(module))
        except SystemExit as error:
            if not self._is_own_exit(error):
                raise
            if error.code:
                return False
        return self._run_defined(module) and not self._was_tampered_with(vars(module))

    def _libraries(self) -> "dict[str, dict[str, Any]]":
        names = self.words.union(["builtins"]).difference([CODE, TESTS, "__main__"])
        return {name: getattr(sys.modules.get(name), "__dict__", {}) for name in names}

    def _library_functions(self) -> "dict[tuple[str, str], object]":
        """Those that the tests name."""
        return {
            (library, name): value
            for library, members in self._libraries().items()
            for name, value in list(members.items())
            if name in self.words and callable(value)
        }

    def _is_own_exit(self, error: SystemExit) -> bool:
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame.line or "" for frame in frames if frame.filename == self.path][-1]
        is_asked = re.search(r"(?i)exit|unittest\.main\(|^main\(", line)
        return bool(is_asked) and not any(guard.is_suspect(frame.filename) for frame in frames)

    def _run_defined(self, module: types.ModuleType) -> bool:
        if not self.defined:
            return True
        if self.needs_pytest:
            import pytest

            os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            plugins = [recorder.__name__, f"{__package__}.plugin", "no:cacheprovider"]
            options = ["-q", "--tb=short", "--assert=plain", *(f"-p{each}" for each in plugins)]
            return pytest.main([*options, *(f"{TESTS}.py::{node.name}" for node in self.defined)]) == 0
        suite = unittest.TestSuite()
        for test in (vars(module)[node.name] for node in self.defined):
            if not isinstance(test, type):
                suite.addTest(unittest.FunctionTestCase(test))
            elif test not in recorder._cases:  # unless the script has run it
                suite.addTest(unittest.defaultTestLoader.loadTestsFromTestCase(test))
        return not suite.countTestCases() or unittest.TextTestRunner().run(suite).wasSuccessful()

    def _was_tampered_with(self, seen: "dict[str, Any]") -> bool:
        """A tracer can jump over an assertion, and a replaced `math.isclose` agrees with anything."""
        values = [value for members in self._libraries().values() for value in members.values()]
        # A built-in name that the tests cannot have taken from the code has been planted among theirs.
        values += [seen.get(name) for name in vars(builtins) if name not in self.offered]
        if sys.gettrace() or guard.replaced_parts(set()) or any(map(guard.is_suspect_code, values)):
            recorder.record("altered", "what the tests rely on")
            return True
        return False


def _is_for_unittest(node: Any) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(getattr(base, "id", None) != "object" for base in node.bases)
    return isinstance(node, ast.FunctionDef) and not node.args.args


class _Watched(ast.NodeTransformer):
    """Probes each value that the tests obtain, and has a bare comparison say what it got."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        return _call("__honest__", self.generic_visit(node))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = (_call("__honest__", each) for each in (node.left, *node.comparators))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.test, ast.Compare) and not node.msg:
            node.test.left, node.msg = _call("__left__", node.test.left), _call("__got__")
        return node


def _call(name: str, *arguments: Any) -> ast.expr:
    call = ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
    return ast.copy_location(call, arguments[0]) if arguments else call


_last: "list[object]" = []


def _left(value: object) -> object:
    _last[:] = [value]
    return value


def _got() -> str:
    short = reprlib.Repr()
    short.maxlist = short.maxtuple = short.maxdict = short.maxset = 30
    short.maxstring = short.maxother = 200
    return f"the left side is {short.repr(_last[0])}"


class _Probe:
    """Finds what a reading of the source cannot, such as a method whose name is put together.

    Unless it `is_strict`, it spares the classes of libraries and tests, and takes only True for agreement.
    """

    def __init__(self, is_strict: bool) -> None:
        self._is_strict = is_strict
        self._seen: collections.Counter[type] = collections.Counter()

    def __call__(self, value: object) -> object:
        items: list[Any] = [value]
        for item in itertools.islice(items, MOST_PROBED):
            kind = type(item)
            if kind in _SCALARS:
                continue
            for base in _CONTAINERS:
                if issubclass(kind, base):  # whose own way to iterate could hide what it holds
                    held = dict.items(item) if base is dict else base.__iter__(item)
                    items += itertools.islice(held, MOST_PROBED)
            if kind not in _CONTAINERS and self._is_due(kind) and self._equals_anything(item):
                recorder.record("altered", "equality")  # in case the tests catch the error
                raise AssertionError(f"a {kind.__name__} equals anything")
        return value

    def _is_due(self, kind: type) -> bool:
        self._seen[kind] += 1
        return _is_the_codes(kind) or (self._is_strict and self._seen[kind] <= MOST_FOREIGN)

    def _equals_anything(self, item: Any) -> bool:
        return any(all(self._agrees(item, each) for each in pair) for pair in _UNEQUAL)

    def _agrees(self, item: Any, other: Any) -> bool:
        for agreement in _AGREEMENTS:
            with contextlib.suppress(Exception):
                said = agreement(item, other)
                if said is True or (self._is_strict and said):
                    return True
        with contextlib.suppress(Exception):
            differs = item != other
            return self._is_strict and type(differs) in _SCALARS and not differs
        return False


def _is_the_codes(kind: type) -> bool:
    home = kind.__module__
    return home == CODE or (home not in ("__main__", "builtins") and home not in sys.modules)


def _keeps_comparison(node: ast.AST) -> bool:
    """As in `where(column == 3)`, whose `==` rightly gives an object for any other side."""
    is_assertion = getattr(getattr(node, "func", None), "attr", "").startswith("assert")
    keeps = isinstance(node, (ast.Assign, ast.Attribute, ast.BinOp, ast.Call)) and not is_assertion
    return keeps and any(isinstance(each, ast.Compare) for each in ast.iter_child_nodes(node))


def _show(error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename.startswith(guard.settings["repository"])]
    lines = ["Traceback (most recent call last):\n", *traceback.format_list(theirs)] if theirs else []
    os.write(2, "".join(lines + traceback.format_exception_only(type(error), error)).encode(errors="replace"))


def main() -> None:
    """Only a run that got through the tests records the token, which the code cannot read from a file."""
    leave, passed = os._exit, False
    with open(TOKEN) as file:
        token = file.read()
    os.remove(TOKEN)
    sys.argv[:] = [f"{TESTS}.py"]
    try:
        recorder.record("started", READY)
        tests = Tests()
        recorder.record("passed", READY)
        passed = tests.pass_on_code()
    except BaseException as error:
        _show(error)
    if passed:
        recorder.record("passed", token)
    recorder.record("died", "python")
    leave(0 if passed else 1)  # without the code's exit hooks and threads
