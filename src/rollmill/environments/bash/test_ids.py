"""Which tests a name in `FAIL_TO_PASS` or `PASS_TO_PASS` stands for.

Data sets took these names from logs, with parsers that shorten ids. So one name can stand for many tests.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

TESTBED = "/testbed/"  # where SWE-bench keeps a repository, and so what the recorded ids call ours

_UNITTEST_NAME = re.compile(r"(\w+) \(([\w.]+)\)")
_PYTEST_ID = re.compile(r"(\S+?\.\w+)::(.+)")
_PROGRESS = re.compile(r"\[(\d+%?\])?")  # pytest's `[100%]` and `[ 50%]`, which a parser took for tests
_LEADING_PATH = re.compile(r"^([^[]*\[)/(?!/).*/(?=.*\])")
_COLOUR = re.compile(r"\[\d+m")
# What a parameter may have been in another place or Python: the repository's folder, and an enum's number.
_VARYING = re.compile(rf"({TESTBED})|\b[A-Z]\w*\.[A-Z][A-Z\d_]*\b")


def match(
    wanted: Iterable[str], tests: Iterable[str], aliases: Mapping[str, list[str]]
) -> dict[str, set[str]]:
    """The tests of each name. `aliases` holds the other names that the recorder found for a test."""
    named: dict[str, set[str]] = defaultdict(set)
    for test in tests:
        for alias in (test, *aliases.get(test, ())):
            for name in _enclosing(test) | _shortened(alias):
                named[name].add(test)

    def tests_of(name: str) -> set[str]:
        # A test that ends without a verdict shares its line of unittest's log with the next.
        for spelling in (name, _dotted(name), _dotted(name.rpartition(" ... ")[2])):
            if spelling in named:
                return named[spelling]
        cases = named.get(name.partition("[")[0], ())
        return {test for test in cases if any(_varies_to(each, name) for each in _shortened(test))}

    return {name: tests_of(name) for name in wanted if not _PROGRESS.fullmatch(name)}


def holds(module: str, name: str) -> bool:
    """Whether a file or a module, of which no test ran, is where a listed test would be."""
    dotted = f".{_dotted(name)}"
    return f".{module}." in dotted or name.startswith((f"{module}::", f"{module}/"))


def file_of(name: str) -> str | None:
    if found := _PYTEST_ID.fullmatch(name):
        return found[1]
    return name if name.endswith(".py") and " " not in name else None


def class_of(name: str) -> str | None:
    """Of a test in unittest's form, with its module."""
    return _dotted(name).rpartition(".")[0] if _UNITTEST_NAME.fullmatch(name) else None


def is_doctest(name: str) -> bool:
    """Pytest names a doctest by its text file, or by its module and what the docstring belongs to."""
    if not (found := _PYTEST_ID.fullmatch(name)):
        return False
    path, inner = found.groups()
    if not path.endswith(".py"):
        return inner == path.rpartition("/")[2]
    is_function = inner.startswith("test") and "." not in inner
    in_module = inner.partition(".")[0] in path.removesuffix(".py").split("/")
    return in_module and not is_function and "::" not in inner


def written_part(name: str) -> str:
    """What the test's source must hold: the name of its function, or a stretch of its docstring."""
    if _PYTEST_ID.fullmatch(name) or " " not in _dotted(name):
        return re.split(r"::|\.", _dotted(name).partition("[")[0])[-1]
    return max(re.findall(r"\w[\w ]*\w", name), key=len, default="")


def _enclosing(test: str) -> set[str]:
    """A test's file, class and function, and a pytest id as unittest would give it."""
    parts = test.partition("[")[0].split("::")
    names = {"::".join(parts[:depth]) for depth in range(1, len(parts) + 1)}
    if len(parts) > 2:
        path = [*parts[0].removesuffix(".py").split("/"), *parts[1:]]
        names |= {".".join(path[start:]) for start in range(len(path) - 2)}
    return names | {test.rpartition("::")[2], parts[-1].rpartition(".")[2]}


def _shortened(test: str) -> set[str]:
    """An id as the parsers leave it, which split a line at its spaces and drop folders and colours."""
    if "::" not in test:
        return {test}
    whole = {test, " ".join(test.split()), test.split()[0]}
    return whole | {
        short for each in whole for short in (_LEADING_PATH.sub(r"\1/", each), _COLOUR.sub("", each))
    }


def _varies_to(test: str, name: str) -> bool:
    function, bracket, parameters = test.partition("[")
    pattern, position = re.escape(function + bracket), 0
    for part in _VARYING.finditer(parameters):
        pattern += re.escape(parameters[position : part.start()])
        pattern += r"/\S*" if part[1] else rf"(?:{re.escape(part[0])}|\d+)"
        position = part.end()
    return bool(position and re.fullmatch(pattern + re.escape(parameters[position:]), name))


def _dotted(name: str) -> str:
    """Turns unittest's `test_x (module.Class)` into the test's id."""
    if found := _UNITTEST_NAME.fullmatch(name):
        return f"{found[2].removesuffix('.' + found[1])}.{found[1]}"
    return name
