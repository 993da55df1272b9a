"""Faults of the machine and of the task's environment, none of which may last as a label."""

import contextlib
import os
import signal
import threading
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from rollmill.core.errors import InfrastructureError
from rollmill.environments.bash import test_run
from support.repositories import (
    BUGGY,
    PYTEST,
    TEST,
    UNITTEST,
    make_environment,
    make_python,
    make_task,
    needs_bubblewrap,
    rewriting,
)

pytestmark = needs_bubblewrap

FIXED = BUGGY.replace("-", "+")


class Gate:
    """Holds this test's own test runs until the file `open` appears, and kills those that wait there."""

    def __init__(self, folder):
        self.folder, self.name = folder, uuid.uuid4().hex[:15]
        folder.mkdir()
        self.code = (
            f"import os, time\nwhile not os.path.exists('{folder}/open'):\n"
            f"    open('/proc/self/comm', 'w').write('{self.name}')\n    time.sleep(0.02)\n"
        )

    @contextlib.contextmanager
    def killing(self, number, times):
        done, killed = threading.Event(), set()

        def watch():
            while len(killed) < times and not done.wait(0.02):
                for process in Path("/proc").glob("[0-9]*"):
                    with contextlib.suppress(OSError):
                        if process not in killed and (process / "comm").read_text().strip() == self.name:
                            os.kill(int(process.name), number)
                            killed.add(process)
            (self.folder / "open").touch()

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield killed
        finally:
            done.set()
            watcher.join()


def gated(tmp_path, command):
    gate = Gate(tmp_path / "gate")
    task = make_task(
        tmp_path, {"calc.py": BUGGY, "tests/test_calc.py": gate.code + TEST}, test_command=command
    )
    environment = make_environment(cache=tmp_path / "cache", read_only=[gate.folder])
    return gate, lambda: environment.grade([(task, rewriting(task, "calc.py", FIXED))])[0].reward


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("command", [UNITTEST, f"{UNITTEST} || exit 1", f"{UNITTEST} 2>&1 | cat"])
def test_tests_killed_from_outside_run_again(tmp_path, command, number):
    gate, reward = gated(tmp_path, command)
    with gate.killing(number, times=1) as killed:
        assert reward() == 1
    assert len(killed) == 1


@pytest.mark.parametrize("command", [UNITTEST, f"{UNITTEST} || exit 1"])
def test_tests_that_are_always_killed_stop_the_job_and_leave_no_zero(tmp_path, command):
    gate, reward = gated(tmp_path, command)
    with gate.killing(signal.SIGKILL, times=99), pytest.raises(InfrastructureError, match="calc were killed"):
        reward()
    assert reward() == 1


def test_kills_for_lack_of_memory_are_named(tmp_path, monkeypatch):
    gate, reward = gated(tmp_path, UNITTEST)
    with gate.killing(signal.SIGKILL, times=99) as killed:
        monkeypatch.setattr(test_run, "_kills_for_memory", iter(range(99)).__next__)
        with pytest.raises(InfrastructureError, match="lack of memory"):
            reward()
    assert len(killed) == test_run.RUNS


@pytest.mark.parametrize(
    "code", ["os.kill(os.getpid(), 9)", "os.killpg(0, 15)", "os.system('kill -9 $PPID')", "os._exit(137)"]
)
def test_a_patch_that_kills_its_tests_scores_zero(tmp_path, code):
    task = make_task(tmp_path)
    (outcome,) = make_environment().grade([(task, rewriting(task, "calc.py", f"import os\n{code}\n{FIXED}"))])
    assert (outcome.status, outcome.reward) == ("ok", 0)


def test_a_bug_or_a_test_command_may_kill_the_tests(tmp_path):
    files = {"calc.py": "import os\nos.kill(os.getpid(), 9)\n", "tests/test_calc.py": TEST}
    task = make_task(tmp_path, files)
    audited = make_environment().audit([task, replace(task, test_command="timeout -s KILL 0.1 sleep 600")])
    assert [each.excluded for each in audited] == [None, None]


@pytest.mark.parametrize(
    "command", [UNITTEST, "python tests/test_calc.py", pytest.param(PYTEST, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("line", "issue", "flags"),
    [
        ("import leftpad", "add subtracts", ["missing_import"]),
        ("import declared", "add subtracts what is declared", ["missing_import"]),
        ("import money", "Write money.py.", []),
        ("import shop.money", "Prices are wrong.", []),
        ("from shop import total", "Prices are wrong.", []),
    ],
)
def test_a_missing_import_is_flagged_unless_the_fix_should_add_it(tmp_path, command, line, issue, flags):
    files = {"shop/__init__.py": "", "requirements.txt": "declared>=1", "tests/test_calc.py": line}
    (audited,) = make_environment().audit([make_task(tmp_path, files, question=issue, test_command=command)])
    assert (audited.excluded, audited.flags) == (None, flags)


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        (UNITTEST, "{} (test_calc.Add)"),
        pytest.param(PYTEST, "tests/test_calc.py::Add::{}", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("top", ["", "from calc import new\n"], ids=["loads", "loads only with the fix"])
def test_a_listed_test_that_does_not_exist_is_flagged(tmp_path, command, pattern, top):
    unlisted = "\n    def test_other(self):\n        import leftpad\n"
    task = make_task(
        tmp_path, {"calc.py": BUGGY, "tests/test_calc.py": top + TEST + unlisted}, test_command=command
    )
    tasks = [replace(task, fail_to_pass=[pattern.format(name)]) for name in ("test_sum", "test_su")]
    assert [each.flags for each in make_environment().audit(tasks)] == [[], ["fail_to_pass_missing"]]


def test_a_repair_gives_new_grades_and_the_episodes_of_a_healthy_task(tmp_path):
    python, site = make_python(tmp_path / "venv")
    tool = python.with_name("lint-it")
    tool.write_text("#!/bin/sh\n")
    files = {"calc.py": BUGGY, "tests/test_calc.py": f"import leftpad\n{TEST}"}
    task = make_task(tmp_path, files, test_command=f"lint-it && {UNITTEST}")

    def look():
        environment = make_environment(cache=tmp_path / "cache", python=python)
        (audited,) = environment.audit([task])
        (outcome,) = environment.grade([(audited, rewriting(task, "calc.py", FIXED))])
        return audited.flags, outcome.reward, audited.content_digest

    unusable = look()
    tool.chmod(0o755)
    incomplete = look()
    (site / "leftpad.py").touch()
    healthy = look()
    assert (unusable[:2], incomplete[:2]) == ((["missing_program"], 0), (["missing_import"], 0))
    assert healthy == ([], 1, "cc60ec3686d909fbcf9007d68847d66a")  # the digest that 0.2.0 gives
    assert len({unusable[2], incomplete[2], healthy[2]}) == 3
