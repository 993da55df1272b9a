"""One run of a task's tests on a fresh copy: apply the patch, restore what is protected, run."""

import json
import os
import re
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import InfrastructureError
from rollmill.environments.bash import git
from rollmill.environments.bash.bubblewrap import find_interpreter, program
from rollmill.environments.bash.files import FOLDER, LINK, MAX_PATH_BYTES, REGULAR, File, Files, overlay
from rollmill.environments.bash.image import Unusable
from rollmill.environments.bash.protection import (
    Protection,
    adds_universal_equal,
    run_as_modules,
    with_doctests,
)
from rollmill.environments.bash.repository import MAX_REPOSITORY_BYTES, Repository
from rollmill.environments.bash.sandbox import Ending, Workspace
from rollmill.environments.bash.task import BashTask
from rollmill.environments.bash.test_command import command_of
from rollmill.environments.bash.test_ids import file_of, is_doctest
from rollmill.environments.bash.test_report import Needs, TestReport, find_needs, read_report

MAX_LOG_BYTES = 200_000_000
MAX_NAME_BYTES = 255
_KILLING = re.compile(rb"(?<![\w.-])(?:timeout|ulimit|p?kill|killall) +[-\w$%\"]")


class TestRun(msgspec.Struct, frozen=True, kw_only=True, rename={"report": "testimony"}):
    """What happened, before any judgement. This is what the cache holds."""

    refusal: str | None = None  # why the patch does not apply
    ending: Ending = "exited"
    code: int = 0
    seconds: float = 0.0
    output: str = ""  # can quote hidden tests, so no model sees it
    report: TestReport = msgspec.field(default_factory=TestReport)
    kills: bool = False  # the test command, or a script of its, stops processes itself
    equals_anything: bool = False  # the patch adds an object that does
    needs: Needs = msgspec.field(default_factory=Needs)  # only of a run without a patch
    undone: str | None = None  # the first protected path that the patch changed

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:200]


def run_tests(
    task: BashTask, repository: Repository, patch: str, sandbox: Sandbox, timeout_s: float
) -> TestRun:
    original = _with_test_patch(task, overlay(repository.files, repository.removed_tests))
    hidden = _differing(repository.files, original)
    command = command_of(task, original, sorted(hidden & original.keys()))
    if image := repository.image:
        origins, modules, programs = [str(repository.folder), image.workdir], image.modules, {}
    else:
        interpreter = find_interpreter(sandbox.python)
        origins, modules, programs = [str(repository.folder)], interpreter.modules, interpreter.programs()
    listed = [*(_within(origins, path) for path in task.protected), *hidden, *_listed_files(task)]
    protection = Protection(original, _redirected(command, dict.fromkeys(origins, ".")), listed, modules)
    try:
        patched = _patched(repository.files, patch) if patch else repository.files
    except git.Refused as error:
        return TestRun(refusal=str(error))
    files = protection.restore(patched) if patch else original
    has_doctests = "doctest" in f"{command} {task.listed_tests}".lower() or any(
        map(is_doctest, task.listed_tests)
    )
    freed = [name for name in original if protection.frees(name)]
    if has_doctests:
        files = files | {
            name: with_doctests(original[name], files[name])
            for name in (_differing(original, files) & original.keys() & files.keys()).difference(freed)
            if name.endswith(".py")
        }
    changed = _differing(original, files)

    with Workspace(sandbox, image) as workspace:
        # By their own paths, the interpreter would start without the recorder and the repository unpatched.
        redirected = _redirected(command, programs | {str(repository.folder): str(workspace.repository)})
        tested = recorded_run(
            workspace,
            files | repository.history(),
            redirected,
            timeout_s,
            origin=repository.folder,
            patched=changed,
            scripts=filter(protection.covers, files),
            freed=freed,
            doctests=has_doctests,
            functions=_listed_functions(task),
            inline="assert" in command,
            module=any(name in files and protection.covers(name) for name in run_as_modules(command)),
        )
    return msgspec.structs.replace(
        tested,
        kills=_kills(redirected, original, protection),
        equals_anything=adds_universal_equal(original, files),
        needs=Needs()
        if patch
        else find_needs(task, original, repository.left_out, tested.report, tested.output),
        undone=min(_differing(repository.files, patched) & _differing(patched, files), default=None),
    )


def recorded_run(
    workspace: Workspace,
    files: Files,
    command: str,
    timeout_s: float,
    *,
    patched: Iterable[str],
    scripts: Iterable[str] = (),
    freed: Iterable[str] = (),
    origin: Path | None = None,
    programs: Sequence[str] = (),
    **others: object,
) -> TestRun:
    """Starts the workspace with the recorder and any more `programs` of `inside/`, and runs the command.

    `patched`, `scripts`, `freed` and the `others` are the recorder's settings.
    """
    root, paths = workspace.root, {"patched": patched, "scripts": scripts, "freed": freed}
    settings = {
        "log": str(root / "venv/recorder.log"),
        "repository": f"{workspace.repository}/",
        **{key: [str(workspace.repository / name) for name in names] for key, names in paths.items()},
        **{"doctests": False, "functions": [], "inline": False, "module": False} | others,
    }
    workspace.start(files, origin=origin, tools=_recorder(workspace.site, settings, programs))
    result = workspace.run(command, timeout_s, {"ROLLMILL_RECORDER": str(root / "venv/recorder.json")})
    with workspace.inspect(root / "venv") as venv:
        report = read_report(_read_log(venv / "recorder.log"), f"{workspace.repository}/")
    return TestRun(
        ending=result.ending, code=result.code, seconds=result.seconds, output=result.output, report=report
    )


def _kills(command: str, files: Files, protection: Protection) -> bool:
    scripts = [
        file.content
        for name, file in files.items()
        if name in command or (protection.covers(name) and name.endswith((".sh", "akefile", "package.json")))
    ]
    return any(map(_KILLING.search, [command.encode(errors="replace"), *scripts]))


def _redirected(command: str, places: dict[str, str]) -> str:
    """Replaces whole paths, and the folders that paths start with."""
    paths = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    return re.sub(rf"(?<![\w./-])(?:{paths})(?![^\s/;&|<>():'\"])", lambda path: places[path[0]], command)


def _within(roots: list[str], path: str) -> str:
    """A protected path from the repository's root, also if it is absolute or written for Windows."""
    mark, written = ("!", path[1:]) if path.startswith("!") else ("", path)
    return mark + re.sub(f"^({'|'.join(map(re.escape, roots))})/", "", written.replace("\\", "/")).lstrip("/")


def _listed_files(task: BashTask) -> list[str]:
    """Not a module that is listed for its doctests, since the fix may belong there."""
    files = ((file_of(name), is_doctest(name)) for name in task.listed_tests)
    return sorted({path for path, doctest in files if path and path.endswith(".py") != doctest})


def _listed_functions(task: BashTask) -> list[str]:
    """Empty unless every listed test could be a plain function, which any runner must call."""
    names = [name.partition("::")[2] or name for name in task.listed_tests]
    return names if all(name.isidentifier() for name in names) else []


def _with_test_patch(task: BashTask, files: Files) -> Files:
    if not task.test_patch or not task.test_patch.strip():
        return files
    try:
        return git.apply(files, task.test_patch, MAX_REPOSITORY_BYTES)
    except git.Refused as error:
        raise Unusable(f"bad_test_patch: {error}") from None


def _patched(files: Files, patch: str) -> Files:
    patched = git.apply(files, patch, MAX_REPOSITORY_BYTES)
    for name in _differing(files, patched) & patched.keys():
        path, (mode, content) = os.fsencode(name), patched[name]
        too_long = len(path) > MAX_PATH_BYTES or max(map(len, path.split(b"/"))) > MAX_NAME_BYTES
        if too_long or (mode == LINK and (b"\0" in content or not 0 < len(content) < 4096)):
            raise git.Refused(f"no file system can hold {name[:100]!a}")
    return patched


def _differing(one: Files, other: Files) -> set[str]:
    return {
        name
        for name in one.keys() | other.keys()
        if one.get(name) != other.get(name) and (one.get(name) or other[name]).mode != FOLDER
    }


def _recorder(site: str, settings: object, programs: Sequence[str]) -> Files:
    """A package that Python loads as it starts, and pytest as a plugin."""
    plugins = "[pytest11]\nrecorder = rollmill_recorder.recorder\nrecorder_guard = rollmill_recorder.plugin\n"
    texts = {
        "recorder.json": json.dumps(settings),
        f"{site}/rollmill_recorder/__init__.py": "",
        **{
            f"{site}/rollmill_recorder/{name}.py": f'"""PYTEST_DONT_REWRITE"""\n{program(name)}'
            for name in ("recorder", "guard", "plugin", *programs)
        },
        f"{site}/rollmill_recorder.pth": "import rollmill_recorder.recorder\n",
        f"{site}/rollmill_recorder-1.dist-info/METADATA": "Name: rollmill-recorder\nVersion: 1\n",
        f"{site}/rollmill_recorder-1.dist-info/entry_points.txt": plugins,
    }
    return {name: File(REGULAR, text.encode()) for name, text in texts.items()}


def _read_log(path: Path) -> bytes:
    """The tests could have put anything here."""
    try:
        if path.parent.is_symlink() or path.is_symlink() or not path.is_file():
            return b""
        return path.read_bytes() if path.stat().st_size <= MAX_LOG_BYTES else b""
    except PermissionError:
        return b""


# Tests that were killed from outside say nothing of a patch, unlike those that a patch killed.
#
# No process learns who sent it SIGKILL. But a patch does the same again, and nothing once it is left out.

RUNS = 3
_CODES = {
    128 + each for each in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
}
_SHELL_REPORT = re.compile(r"(?:^|\d +|\] )(?:Killed|Terminated|Hangup)\b", re.M)
# What Python, xdist, Go and make say of a child that was killed.
_CHILD_REPORT = re.compile(
    r"SIG(?:KILL|TERM)|KeyboardInterrupt|crashed while running|signal: (?:killed|terminated)|Error 1(?:37|43)"
    r"|(?<![\w.])-(?:9|15) [=!]= 0|0 [=!]= -(?:9|15)\b"
)


def undisturbed(
    subject: str, run: Callable[[str], TestRun], patch: str, passes: Callable[[TestRun], bool]
) -> TestRun:
    """A run of the patch that nothing outside ended. `run` takes a patch."""
    short_of_memory = 0
    for attempt in range(1, RUNS + 1):
        earlier = _kills_for_memory()
        tested = run(patch)
        starved = _kills_for_memory() > earlier
        # In a pipe, a Python that is killed before its tests begin leaves an exit status of 0.
        sound = tested.kills or tested.report.had_runner or not tested.report.vanished
        if tested.ending != "exited" or (sound and passes(tested)):
            return tested
        if not _was_killed(tested) and (attempt > 1 or not (starved or _may_have_lost_a_process(tested))):
            return tested
        short_of_memory += starved
    if short_of_memory == RUNS:
        raise InfrastructureError(
            f"The kernel killed the tests of {subject} {RUNS} times for lack of memory. "
            "Give the job more memory or fewer cores, or lower `sandbox.memory_mb`."
        )
    control = run("") if patch else tested
    if _was_killed(control) and not (control.kills or control.report.signalled):
        raise InfrastructureError(
            f"The tests of {subject} were killed {RUNS} times in a row, even without a patch. "
            "Stop what kills them, and run again. If they kill themselves, remove the task."
        )
    return tested


def _was_killed(tested: TestRun) -> bool:
    reported = (tested.report.vanished or tested.code != 0) and _SHELL_REPORT.search(tested.output)
    return tested.ending == "exited" and (
        tested.code in _CODES or bool(reported and not _ran_through(tested))
    )


def _ran_through(tested: TestRun) -> bool:
    return tested.report.had_runner and tested.report.finished


def _may_have_lost_a_process(tested: TestRun) -> bool:
    """Enough to run the tests once more, though a patch or a test can give the same signs."""
    return tested.report.vanished or any(
        each.search(tested.output) for each in (_SHELL_REPORT, _CHILD_REPORT)
    )


def _kills_for_memory() -> int:
    """On this machine since it started, those for a control group's limit included."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M):
            return int(count[1])
    return 0
