"""What the recorder saw during a test run: whether that earns the reward, and what the tests lack."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import msgspec

from rollmill.environments.bash.files import Files
from rollmill.environments.bash.task import BashTask
from rollmill.environments.bash.test_ids import TESTBED, file_of, holds, match, written_part

# A test's worst event stands. One that started and never ended counts as failed.
_SEVERITY = {"started": 0, "passed": 1, "xfailed": 2, "skipped": 3, "unloadable": 4, "failed": 5}


@dataclass(frozen=True)
class TestReport:
    tests: dict[str, str] = field(default_factory=dict)  # outcomes by name
    aliases: dict[str, list[str]] = field(default_factory=dict)  # other names that a log may give a test
    examples: dict[str, str] = field(default_factory=dict)  # a digest of each protected doctest
    finished: bool = True  # every runner that began reached its end
    had_runner: bool = False  # one that the recorder can watch began
    vanished: bool = False  # a Python process ended without shutting down
    signalled: bool = False  # a Python process sent a signal to itself
    altered: list[str] = field(default_factory=list)  # parts of a runner that the repository's code changed
    forced: list[str] = field(default_factory=list)  # tests that patched code ended with a skip or an xfail
    doubted: list[str] = field(default_factory=list)  # tests whose source does not explain their outcome
    lacks: dict[str, list[str]] = field(default_factory=dict)  # the modules that each test could not import


def read_report(log: bytes, repository: str = TESTBED) -> TestReport:
    """`repository` is the folder that the tests ran in, which their parameters may name."""
    tests: dict[str, str] = {}
    names: dict[str, list[str]] = defaultdict(list)
    for line in log.splitlines():
        try:
            event, name = msgspec.json.decode(line, type=tuple[str, str])
        except (msgspec.DecodeError, ValueError):
            continue
        name = name.replace(repository, TESTBED).replace("::()::", "::")  # as pytest 3 has it
        if event in _SEVERITY:
            tests[name] = max(event, tests.get(name, event), key=_SEVERITY.__getitem__)
        else:
            names[event].append(name)
    return TestReport(
        tests=tests,
        aliases=_by_test(names["alias"]),
        examples={test: " ".join(found) for test, found in _by_test(names["examples"]).items()},
        finished=len(names["begin"]) == len(names["end"]) and not names["cut_short"],
        had_runner=any(runner != "script" for runner in names["begin"]),
        vanished=len(names["born"]) != len(names["died"]),
        signalled=any(number != "0" for number in names["signalled"]),
        altered=sorted(set(names["altered"])),
        forced=sorted(set(names["forced"])),
        doubted=sorted(set(names["doubted"])),
        lacks=_by_test(names["lacks"]),
    )


def _by_test(lines: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for fact, _, test in (line.partition("\n") for line in dict.fromkeys(lines)):
        found.setdefault(test, []).append(fact)
    return found


def alters_runner(report: TestReport, before: TestReport) -> bool:
    return not set(report.altered) <= set(before.altered)


def without_dodges(report: TestReport, before: TestReport) -> TestReport:
    """Fails each test that owes its outcome to the patch's interference. `before` had no patch."""
    ran = {name for name, outcome in before.tests.items() if outcome in ("passed", "failed", "started")}
    excused = {name for name, outcome in before.tests.items() if outcome in ("skipped", "xfailed")}
    dodged = [name for name in report.forced if name not in excused and name not in before.forced]
    dodged += ran.intersection(report.doubted).difference(before.doubted)
    dodged += [name for name, now in report.examples.items() if before.examples.get(name, now) != now]
    return replace(report, tests=report.tests | dict.fromkeys(dodged, "failed"))


def unmet(task: BashTask, report: TestReport, before: TestReport) -> dict[str, str]:
    """The listed names that break SWE-bench's rule, each with its worst outcome.

    Every listed test passes or fails as expected, whatever the others do, and one of `PASS_TO_PASS` may be
    skipped. A name that stands for several tests needs this of each, and none of them may go missing.
    """
    found, to_fix = {}, set(task.fail_to_pass)
    aliases = before.aliases | report.aliases
    loaded = {test for test, outcome in before.tests.items() if outcome != "unloadable"}
    for name, tests in match(task.listed_tests, {*before.tests, *report.tests}, aliases).items():
        if name not in to_fix and before.tests.get(name) == "passed":  # so it names none that failed then
            tests = {test for test in tests if before.tests.get(test) != "failed"}
        was = {test: before.tests[test] for test in tests & loaded}
        now = {test: report.tests[test] for test in tests if test in report.tests}
        # Parsers do not see a skipped case of a test, so one that never ran may stay skipped.
        skipped = [test for test, outcome in now.items() if outcome == "skipped"]
        is_idle = len(skipped) < len(now) and all(was.get(test, "skipped") == "skipped" for test in skipped)
        accepted = ["passed", "xfailed", *(["skipped"] if is_idle or name not in to_fix else [])]
        if wrong := set(now.values()).difference(accepted):
            found[name] = max(wrong, key=_SEVERITY.__getitem__)
        elif len(now) < max(len(was), 1):  # counted, as an id that holds an address differs from run to run
            found[name] = "not run"
    return found


def really_ran(report: TestReport, before: TestReport) -> bool:
    """Whether a run that exited with 0 got through the tests that were there without the patch."""
    outcomes = set(report.tests.values())
    if outcomes & {"started", "unloadable", "failed"}:
        return False
    if (report.had_runner or before.had_runner) and not (report.finished and "passed" in outcomes):
        return False
    # A fix may change the cases that a test is parametrised with, but not remove the test.
    functions = {name.partition("[")[0] for name in report.tests}
    for name, was in before.tests.items():
        now = report.tests.get(name)
        if was in ("skipped", "xfailed") or now == "passed":
            continue
        if now is not None or (was != "unloadable" and name.partition("[")[0] not in functions):
            return False
    return True


# What a task's tests lack before any patch, and whether the environment or the fix must supply it.

_NO_MODULE = re.compile(r"Error: (?:No module named|cannot import name '\w+' from) '([\w.]+)'")
_NO_PROGRAM = re.compile(
    r"^\S+: (?:line )?\d+: (\S+): (?:command not found|not found|Permission denied)$"
    r"|PermissionError: \[Errno 13\] Permission denied: '([\w.-]+|\S*/s?bin/[\w.-]+)'$",
    re.M,
)
_ABSENCE = re.compile(r"No such file|No module named|cannot import name|Cannot find module|: not found$")
_MODULE_NAME = re.compile(r"(?:No module named|cannot import name) '([\w.]+)'")
_REQUIREMENTS = re.compile(r"(.*requirements.*\.(txt|in)|pyproject\.toml|setup\.(py|cfg)|environment\.ya?ml)")


@dataclass(frozen=True)
class Needs:
    """None of it depends on the issue, which is no part of a test run's cache key."""

    required: list[str] = field(default_factory=list)  # missing modules that the repository says to install
    modules: list[str] = field(default_factory=list)  # other missing modules that are not the repository's
    programs: list[str] = field(default_factory=list)  # likewise, absent or not executable
    absent_tests: list[str] = field(default_factory=list)  # of `FAIL_TO_PASS`
    ignored: list[str] = field(default_factory=list)  # files that were left out of the copy

    def missing_modules(self, issue: str) -> list[str]:
        return [*self.required, *_unmentioned(self.modules, issue)]

    def missing_programs(self, issue: str) -> list[str]:
        return _unmentioned(self.programs, issue)


def find_needs(task: BashTask, files: Files, left_out: list[str], report: TestReport, output: str) -> Needs:
    """`files` hold the hidden tests too."""
    own = {part.removesuffix(".py") for name in files for part in name.split("/")}
    wanted = b"\n".join(file.content for name, file in files.items() if _REQUIREMENTS.fullmatch(name))
    required: set[str] = set()
    modules: set[str] = set()
    for module in _failed_imports(task, report, output):
        top = module.partition(".")[0]
        if top not in own:
            named = re.search(rb"(?i)\b(py|python-)?%s\b" % top.replace("_", "[-_]").encode(), wanted)
            (required if named else modules).add(top)
        elif module == top and f"src/{top}/__init__.py" in files and f"No module named '{top}'" in output:
            required.add(top)  # the repository itself is not installed
    # Beside listed tests, the output may be that of tests that do not count.
    heard = "" if task.fail_to_pass and report.had_runner else output
    programs = {posixpath.basename("".join(found)) for found in _NO_PROGRAM.findall(heard)} - own
    absent, ignored = _absent_tests(task, files, report), _missed(left_out, own, output)
    return Needs(sorted(required), sorted(modules), sorted(programs), absent, ignored)


def _missed(left_out: list[str], own: set[str], output: str) -> list[str]:
    """The left-out files and folders that a complaint about something absent names."""
    complaints = " ".join(line for line in output.splitlines() if _ABSENCE.search(line))
    words = set(re.findall(r"[\w.-]+", complaints))
    for module in _MODULE_NAME.findall(complaints):
        words |= {f"{part}{suffix}" for part in module.split(".") for suffix in ("", ".py")}
    paths = (name.split("/") for name in left_out if "/site-packages/" not in name)
    tops = (
        next((part for part in parts if part.removesuffix(".py") not in own), parts[-1]) for parts in paths
    )
    return sorted(words.intersection(tops))


def _failed_imports(task: BashTask, report: TestReport, output: str) -> list[str]:
    """Only those that stand in the way of the reward."""
    if not report.tests:
        return _NO_MODULE.findall(output)

    def concerns(test: str, wanted: list[str]) -> bool:
        return any(test in matched.get(name, ()) or holds(test, name) for name in wanted)

    matched, found = match(task.listed_tests, report.tests, report.aliases), []
    for test, modules in report.lacks.items():
        if report.tests.get(test) in ("failed", "unloadable"):
            counts = not task.listed_tests or concerns(test, task.listed_tests)
        else:
            counts = report.tests.get(test) == "skipped" and concerns(test, task.fail_to_pass)
        found += modules if counts else []
    return found


def _absent_tests(task: BashTask, files: Files, report: TestReport) -> list[str]:
    """A test that did not run may be in a file that only the fix lets load, so its name is looked for."""
    if not report.had_runner:
        return []
    unloaded = [name for name, outcome in report.tests.items() if outcome in ("unloadable", "skipped")]
    absent = []
    for name, tests in match(task.fail_to_pass, report.tests, report.aliases).items():
        # The fix may add a case to a test.
        if tests or ("[" in name and any(match([name.partition("[")[0]], report.tests, {}).values())):
            continue
        path, pattern = file_of(name), re.compile(rb"\b%s\b" % re.escape(written_part(name).encode()))
        written = (not path or path in files) and any(
            pattern.search(file.content)
            for each, file in files.items()
            if each == path or each.endswith(".py")
        )
        # A description in place of an id does not say which module holds the test.
        hidden = any(holds(each, name) or not path for each in unloaded)
        if not (written and (hidden or not report.finished or not report.tests)):
            absent.append(name)
    return absent


def _unmentioned(names: list[str], issue: str) -> list[str]:
    """What the issue names may be what it asks for."""
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", issue)]
