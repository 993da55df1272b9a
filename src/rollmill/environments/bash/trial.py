"""One run of a task's tests on a fresh copy: apply the patch, restore what is protected, run."""

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.task import Task
from rollmill.environments.bash import git
from rollmill.environments.bash.equality import adds_universal_equal
from rollmill.environments.bash.files import FOLDER, LINK, MAX_PATH_BYTES, REGULAR, File, Files, overlay
from rollmill.environments.bash.interpreter import find_interpreter, program
from rollmill.environments.bash.needs import Needs, find_needs
from rollmill.environments.bash.protection import Protection, run_as_modules
from rollmill.environments.bash.repository import MAX_REPOSITORY_BYTES, Repository, Unusable
from rollmill.environments.bash.testimony import Testimony, read_testimony
from rollmill.environments.bash.workspace import Ending, Workspace

MAX_LOG_BYTES = 200_000_000
MAX_NAME_BYTES = 255
_KILLING = re.compile(rb"(?<![\w.-])(?:timeout|ulimit|p?kill|killall) +[-\w$%\"]")


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What happened, before any judgement. This is what the cache holds."""

    refusal: str | None = None  # why the patch does not apply
    ending: Ending = "exited"
    code: int = 0
    seconds: float = 0.0
    output: str = ""  # can quote hidden tests, so no model sees it
    testimony: Testimony = field(default_factory=Testimony)
    kills: bool = False  # the test command, or a script of its, stops processes itself
    equals_anything: bool = False  # the patch adds an object that does
    needs: Needs = field(default_factory=Needs)  # only of a run without a patch


def run_trial(task: Task, repository: Repository, patch: str, sandbox: Sandbox, timeout_s: float) -> Trial:
    original = _with_test_patch(task, overlay(repository.files, repository.removed_tests))
    hidden = _differing(repository.files, original)
    command = _command_of(task, sorted(hidden & original.keys()))
    interpreter, origin = find_interpreter(sandbox.python), str(repository.folder)
    listed = [*(_within(origin, path) for path in task.protected), *hidden, *_listed_files(task)]
    protection = Protection(original, _redirected(command, {origin: "."}), listed, interpreter.modules)
    try:
        files = protection.restore(_patched(repository.files, patch)) if patch else original
    except git.Refused as error:
        return Trial(refusal=str(error))
    changed = _differing(original, files)

    with Workspace(sandbox) as workspace:
        root = workspace.root
        settings = {
            "log": str(root / "venv/witness.log"),
            "repository": f"{root}/repo/",
            "patched": [str(root / "repo" / name) for name in changed],
            "scripts": [str(root / "repo" / name) for name in files if protection.covers(name)],
            "inline": "assert" in command,
            "module": any(name in files and protection.covers(name) for name in run_as_modules(command)),
        }
        tools = _witness(interpreter.site, settings)
        # By their own paths, the interpreter would start without the witness and the repository unpatched.
        command = _redirected(command, interpreter.programs() | {origin: str(root / "repo")})
        workspace.start(files | repository.history(), origin=repository.folder, tools=tools)
        result = workspace.run(command, timeout_s, {"ROLLMILL_WITNESS": str(root / "venv/witness.json")})
        with workspace.inspect() as seen:
            testimony = read_testimony(_read_log(seen / "venv/witness.log"))
    return Trial(
        ending=result.ending,
        code=result.code,
        seconds=result.seconds,
        output=result.output,
        testimony=testimony,
        kills=_kills(command, original, protection),
        equals_anything=adds_universal_equal(original, files),
        needs=Needs() if patch else find_needs(task, original, repository.left_out, testimony, result.output),
    )


def _command_of(task: Task, hidden: list[str]) -> str:
    """A SWE-bench row names tests and no command, so pytest runs their files."""
    if task.test_command and task.test_command.strip():
        return task.test_command
    files = _listed_files(task) or [name for name in hidden if name.endswith(".py")]
    if files or task.fail_to_pass:
        return f"python -m pytest --continue-on-collection-errors {shlex.join(files)}"
    raise Unusable("no_test_command: the task has no `test_command` and names no test files")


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


def _within(repository: str, path: str) -> str:
    """A protected path from the repository's root, also if it is absolute or written for Windows."""
    mark, written = ("!", path[1:]) if path.startswith("!") else ("", path)
    return mark + written.replace("\\", "/").removeprefix(f"{repository}/").lstrip("/")


def _listed_files(task: Task) -> list[str]:
    files = {name.partition("::")[0] for name in (*task.fail_to_pass, *task.pass_to_pass)}
    return sorted(name for name in files if name.endswith(".py") and " " not in name)


def _with_test_patch(task: Task, files: Files) -> Files:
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


def _witness(site: str, settings: object) -> Files:
    """A package that Python loads as it starts, and pytest as a plugin."""
    plugins = "[pytest11]\nwitness = rollmill_witness.witness\nwitness_guard = rollmill_witness.plugin\n"
    texts = {
        "witness.json": json.dumps(settings),
        f"{site}/rollmill_witness/__init__.py": "",
        **{
            f"{site}/rollmill_witness/{name}.py": f'"""PYTEST_DONT_REWRITE"""\n{program(name)}'
            for name in ("witness", "guard", "plugin")
        },
        f"{site}/rollmill_witness.pth": "import rollmill_witness.witness\n",
        f"{site}/rollmill_witness-1.dist-info/METADATA": "Name: rollmill-witness\nVersion: 1\n",
        f"{site}/rollmill_witness-1.dist-info/entry_points.txt": plugins,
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
