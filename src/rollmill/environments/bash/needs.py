"""What a task's tests lack before any patch, and whether the environment or the fix must supply it."""

import posixpath
import re
from dataclasses import dataclass, field

from rollmill.core.task import Task
from rollmill.environments.bash.files import Files
from rollmill.environments.bash.testimony import Testimony, concerns, unseen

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


def find_needs(task: Task, files: Files, left_out: list[str], testimony: Testimony, output: str) -> Needs:
    """`files` hold the hidden tests too."""
    own = {part.removesuffix(".py") for name in files for part in name.split("/")}
    wanted = b"\n".join(file.content for name, file in files.items() if _REQUIREMENTS.fullmatch(name))
    required: set[str] = set()
    modules: set[str] = set()
    for module in _failed_imports(task, testimony, output):
        top = module.partition(".")[0]
        if top not in own:
            named = re.search(rb"(?i)\b(py|python-)?%s\b" % top.replace("_", "[-_]").encode(), wanted)
            (required if named else modules).add(top)
        elif module == top and f"src/{top}/__init__.py" in files and f"No module named '{top}'" in output:
            required.add(top)  # the repository itself is not installed
    # Beside listed tests, the output may be that of tests that do not count.
    heard = "" if task.fail_to_pass and testimony.had_runner else output
    programs = {posixpath.basename("".join(found)) for found in _NO_PROGRAM.findall(heard)} - own
    absent, ignored = _absent_tests(task, files, testimony), _missed(left_out, own, output)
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


def _failed_imports(task: Task, testimony: Testimony, output: str) -> list[str]:
    """Only those that stand in the way of the reward."""
    if not testimony.tests:
        return _NO_MODULE.findall(output)
    listed = [*task.fail_to_pass, *task.pass_to_pass]
    found = []
    for test, modules in testimony.lacks.items():
        if testimony.tests.get(test) in ("failed", "unloadable"):
            counts = not listed or concerns(test, listed)
        else:
            counts = testimony.tests.get(test) == "skipped" and concerns(test, task.fail_to_pass)
        found += modules if counts else []
    return found


def _absent_tests(task: Task, files: Files, testimony: Testimony) -> list[str]:
    """A test that did not run may be in a file that only the fix lets load, so its name is looked for."""
    if not testimony.had_runner:
        return []
    unloaded = [name for name, outcome in testimony.tests.items() if outcome in ("unloadable", "skipped")]
    absent = []
    for name in unseen(testimony, task.fail_to_pass):
        path, _, rest = name.partition("[")[0].partition("::")
        word = (rest.rpartition("::")[2] or path.partition(" ")[0]).rpartition(".")[2]
        pattern = re.compile(rb"\b%s\b" % re.escape(word.encode()))
        written = (not rest or path in files) and any(
            pattern.search(file.content)
            for each, file in files.items()
            if each == path or each.endswith(".py")
        )
        # A description in place of an id does not say which module holds the test.
        hidden = any(concerns(each, [name]) for each in unloaded) or (not rest and bool(unloaded))
        if not (written and (hidden or not testimony.finished or not testimony.tests)):
            absent.append(name)
    return absent


def _unmentioned(names: list[str], issue: str) -> list[str]:
    """What the issue names may be what it asks for."""
    return [name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", issue)]
