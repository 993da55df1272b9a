"""The command that runs a task's tests. A SWE-bench row names its tests and no command."""

import posixpath
import shlex

from rollmill.environments.bash.files import Files
from rollmill.environments.bash.image import Unusable
from rollmill.environments.bash.task import BashTask
from rollmill.environments.bash.test_ids import class_of, file_of, is_doctest

# A project's own runner gets SWE-bench's settings as variables, which a script of the same name ignores.
_RUNTESTS = 'DJANGO_TEST_PROCESSES=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" python tests/runtests.py'
_BIN_TEST = "SYMPY_USE_CACHE=no PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning python bin/test"


def command_of(task: BashTask, files: Files, hidden: list[str]) -> str:
    """`hidden` are the files of its test patch."""
    if task.test_command and task.test_command.strip():
        return task.test_command
    listed = task.listed_tests
    paths = sorted({path for name in listed if (path := file_of(name)) and _pytest_reads(path, name, files)})
    modules = [name for name in hidden if name.endswith(".py")]
    if listed and not paths:
        if "tests/runtests.py" in files:
            return f"{_RUNTESTS} {shlex.join(_labels(listed, modules, files))}"
        if "bin/test" in files and b"python" in files["bin/test"].content.partition(b"\n")[0]:
            return f"{_BIN_TEST} {shlex.join(modules)}"
    if not (paths or modules or task.fail_to_pass):
        raise Unusable("no_test_command: the task has no `test_command` and names no test files")
    options = {
        "--doctest-modules" if path.endswith(".py") else f"--doctest-glob={posixpath.basename(path)}"
        for path in filter(None, map(file_of, filter(is_doctest, listed)))
    }
    arguments = [*sorted(options), *(paths or modules)]
    return f"python -m pytest --continue-on-collection-errors {shlex.join(arguments)}"


def _pytest_reads(path: str, name: str, files: Files) -> bool:
    """A docstring that names a test can look like an id."""
    return path.endswith(".py") or (path in files and "::" in name)


def _labels(listed: list[str], hidden: list[str], files: Files) -> list[str]:
    """The modules under `tests/` that the test patch changes, or that hold a listed test."""
    holders = {owner.rpartition(".")[0] for owner in filter(None, map(class_of, listed))}
    named = {f"tests/{module.replace('.', '/')}.py" for module in holders} & files.keys()
    paths = (path.removesuffix(".py") for path in {*hidden, *named} if path.startswith("tests/"))
    return sorted(path.removeprefix("tests/").removesuffix("/__init__").replace("/", ".") for path in paths)
