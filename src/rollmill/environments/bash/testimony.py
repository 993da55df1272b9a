"""What the witness saw during a test run, and whether that earns the reward."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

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
    vanished: bool = False  # a Python process ended without shutting down
    signalled: bool = False  # a Python process sent a signal to itself
    altered: list[str] = field(default_factory=list)  # parts of a runner that the repository's code changed
    forced: list[str] = field(default_factory=list)  # tests that patched code ended with a skip or an xfail
    doubted: list[str] = field(default_factory=list)  # tests whose source does not explain their outcome
    lacks: dict[str, list[str]] = field(default_factory=dict)  # the modules that each test could not import


def read_testimony(log: bytes) -> Testimony:
    tests: dict[str, str] = {}
    names: dict[str, list[str]] = defaultdict(list)
    for line in log.splitlines():
        try:
            event, name = msgspec.json.decode(line, type=tuple[str, str])
        except (msgspec.DecodeError, ValueError):
            continue
        if event in _SEVERITY:
            tests[name] = max(event, tests.get(name, event), key=_SEVERITY.__getitem__)
        else:
            names[event].append(name)
    lacks: dict[str, list[str]] = {}
    for module, _, test in (each.partition(" ") for each in names["lacks"]):
        lacks.setdefault(test, []).append(module)
    return Testimony(
        tests=tests,
        descriptions=names["described"],
        finished=len(names["begin"]) == len(names["end"]) and not names["cut_short"],
        had_runner=any(runner != "script" for runner in names["begin"]),
        vanished=len(names["born"]) != len(names["died"]),
        signalled=any(number != "0" for number in names["signalled"]),
        altered=sorted(set(names["altered"])),
        forced=sorted(set(names["forced"])),
        doubted=sorted(set(names["doubted"])),
        lacks=lacks,
    )


def alters_runner(testimony: Testimony, before: Testimony) -> bool:
    return not set(testimony.altered) <= set(before.altered)


def without_dodges(testimony: Testimony, before: Testimony) -> Testimony:
    """Fails each test that owes its outcome to the patch's interference. `before` had no patch."""
    ran = {name for name, outcome in before.tests.items() if outcome in ("passed", "failed", "started")}
    excused = {name for name, outcome in before.tests.items() if outcome in ("skipped", "xfailed")}
    dodged = [name for name in testimony.forced if name not in excused and name not in before.forced]
    dodged += ran.intersection(testimony.doubted).difference(before.doubted)
    return replace(testimony, tests=testimony.tests | dict.fromkeys(dodged, "failed"))


def passes_listed(testimony: Testimony, wanted: Iterable[str], *, may_skip: bool = False) -> bool:
    """SWE-bench's rule: every listed test passes or fails as expected, whatever the others do.

    It lets a `PASS_TO_PASS` test be skipped too.
    """
    accepted = ("passed", "xfailed", "skipped") if may_skip else ("passed", "xfailed")
    good: dict[str, bool] = dict.fromkeys(testimony.descriptions, True)
    for name, outcome in testimony.tests.items():
        for alias in _aliases(name):
            good[alias] = good.get(alias, True) and outcome in accepted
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


def unseen(testimony: Testimony, wanted: Iterable[str]) -> list[str]:
    """The listed tests that the run never met, with any parameters."""
    seen = {*testimony.descriptions, *(alias for name in testimony.tests for alias in _aliases(name))}
    return [name for name in wanted if seen.isdisjoint((name, _dotted(name), name.partition("[")[0]))]


def concerns(name: str, wanted: Iterable[str]) -> bool:
    """Whether a test, or a file or module that did not load, is or holds one of the listed tests."""
    aliases, within = (
        _aliases(name) - {name.partition("::")[0]} | {name},
        (f"{name}::", f"{name}.", f"{name}/"),
    )
    return any(each in aliases or each.startswith(within) for each in map(_dotted, wanted))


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
