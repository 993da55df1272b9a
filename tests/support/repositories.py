"""Small repositories, and agents that run given commands in them."""

import asyncio
import shutil
import subprocess
import venv
from pathlib import Path

import pytest

from rollmill.core.config.environments import Grading, Sandbox
from rollmill.environments import loader
from rollmill.environments.base import Setup
from rollmill.environments.bash.files import REGULAR, File
from rollmill.environments.bash.git import diff
from rollmill.environments.bash.task import BashTask

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")

BUGGY = "def add(a, b):\n    return a - b\n"
FIX = "sed -i 's/a - b/a + b/' calc.py"
UNITTEST = "python -m unittest discover -s tests"
PYTEST = "python -m pytest -q -p no:hypothesispytest -p no:anyio"  # two plugins that are slow to load
TEST = """import unittest
from calc import add

class Add(unittest.TestCase):
    def test_sum(self):
        self.assertEqual(add(2, 3), 5)

    def test_zero(self):
        self.assertEqual(add(2, 0), 2)
"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def make_task(folder, files=None, **fields):
    """By default, a calculator that subtracts, with nothing listed as protected."""
    repository = folder / "dépôt one"
    write_files(repository, {"calc.py": BUGGY, "tests/test_calc.py": TEST} if files is None else files)
    defaults = {"task_id": "calc", "question": "add subtracts", "test_command": UNITTEST}
    return BashTask(
        split="train", family="bash", environment="bash", repo=str(repository), **defaults | fields
    )


def make_environment(*, timeout_s=120, cache=None, **sandbox):
    setup = Setup(sandbox=Sandbox(**sandbox), grading=Grading(timeout_s=timeout_s), cache=cache)
    return loader.make_environment("bash", None, setup)


def make_python(folder):
    """An interpreter with no packages, and the folder for them."""
    venv.create(folder, symlinks=True)
    return folder / "bin/python", next(folder.glob("lib/python*/site-packages"))


def rewriting(task, name, text):
    """The patch that gives one file this text."""
    before, after = Path(task.repo, name).read_bytes(), text.encode()
    return diff({name: File(REGULAR, before)}, {name: File(REGULAR, after)})


def fenced(command):
    return f"I will run this.\n```bash\n{command}\n```"


def play(environment, task, *commands):
    """Each command's observation, and the patch."""

    async def episode():
        async with environment.session(task) as session:
            steps = [await session.step(fenced(command)) for command in commands]
            return [step.observation for step in steps], await session.answer()

    return asyncio.run(episode())


def score(environment, task, *commands):
    observations, patch = play(environment, task, *commands)
    assert all(text.startswith("Exit code 0") for text in observations), observations
    return environment.grade([(task, patch)])[0]


def git(folder, *arguments, feed=None):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(command, cwd=folder, input=feed, check=True, capture_output=True).stdout.decode()


def commit_all(folder, message):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message)
    return git(folder, "rev-parse", "HEAD").strip()
