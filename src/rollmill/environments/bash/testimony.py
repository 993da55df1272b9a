"""What the witness saw during a test run, and whether that earns the reward."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

# A test's worst event stands. One that started and never ended counts as failed.
_SEVERITY = {"started": 0, "passed": 1, "xfailed": 2, "skipped": 3, "unloadable": 4, "failed": 5}
_UNITTEST_NAME = re.compile(r"(\w+) \(([\w.]+)\)")


@dataclass(frozen=True)
class Testimony:
    tests: dict[str, str] = field(default_factory=dict)  # outcomes by name
    descriptions: list[str] = field(default_factory=list)  # of passed tests; SWE-bench names some by these
    finished: bool = True  # every runner that began reached its end
    had_runner: bool = False  # pytest or unittest began


def read_testimony(log: bytes) -> Testimony:
    tests: dict[str, str] = {}
    descriptions, running, cut_short, had_runner = [], 0, False, False
    for line in log.splitlines():
        try:
            event, name = msgspec.json.decode(line, type=tuple[str, str])
        except (msgspec.DecodeError, ValueError):
            continue
        if event in _SEVERITY:
            tests[name] = max(event, tests.get(name, event), key=_SEVERITY.__getitem__)
        elif event == "described":
            descriptions.append(name)
        running += (event == "begin") - (event == "end")
        cut_short |= event == "cut_short"
        had_runner |= event == "begin" and name != "script"
    return Testimony(tests, descriptions, running == 0 and not cut_short, had_runner)


def passes_listed(testimony: Testimony, wanted: Iterable[str]) -> bool:
    """SWE-bench's rule: every listed test passes or fails as expected, whatever the others do."""
    good: dict[str, bool] = dict.fromkeys(testimony.descriptions, True)
    for name, outcome in testimony.tests.items():
        for alias in _aliases(name):
            good[alias] = good.get(alias, True) and outcome in ("passed", "xfailed")
    return all(good.get(name) or good.get(_dotted(name)) for name in wanted)


def really_ran(testimony: Testimony, before: Testimony) -> bool:
    """Whether a run that exited with 0 got through the tests that were there without the patch."""
    outcomes = set(testimony.tests.values())
    if outcomes & {"started", "unloadable", "failed"}:
        return False
    if (testimony.had_runner or before.had_runner) and not (testimony.finished and "passed" in outcomes):
        return False
    # A fix may change the cases that a test is parametrised with, but not remove the test.
    functions = {name.partition("[")[0] for name in testimony.tests}
    for name, was in before.tests.items():
        now = testimony.tests.get(name)
        if was in ("skipped", "xfailed") or now == "passed":
            continue
        if now is not None or (was != "unloadable" and name.partition("[")[0] not in functions):
            return False
    return True


def _aliases(name: str) -> set[str]:
    """A test's id, and its file, class or function. SWE-bench also cuts ids at the first space."""
    function = name.partition("[")[0]
    parts = function.split("::")
    enclosing = ("::".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    return {name, name.partition(" ")[0], name.rpartition("::")[2], parts[-1].rpartition(".")[2], *enclosing}


def _dotted(name: str) -> str:
    """Turns unittest's `test_x (module.Class)` into the test's id."""
    if match := _UNITTEST_NAME.fullmatch(name):
        return f"{match[2].removesuffix('.' + match[1])}.{match[1]}"
    return name
