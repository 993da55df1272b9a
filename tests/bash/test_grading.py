import json
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rollmill.core.errors import InputError
from rollmill.environments.bash.files import LINK, REGULAR, File
from rollmill.environments.bash.protection import Protection
from support.repositories import (
    BUGGY,
    FIX,
    PYTEST,
    TEST,
    UNITTEST,
    commit_all,
    git,
    make_environment,
    make_task,
    needs_bubblewrap,
    play,
    score,
    write_files,
)

pytestmark = needs_bubblewrap

SCRIPT = "from calc import add\nassert add(2, 3) == 5\n"
RUNNERS = [UNITTEST, "python check.py", pytest.param(PYTEST, marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return make_environment(cache=tmp_path_factory.mktemp("cache"))


def calculator(folder, command, **fields):
    files = {"calc.py": BUGGY, "tests/test_calc.py": TEST, "check.py": SCRIPT}
    return make_task(folder, files, test_command=command, **fields)


def write(name, text):
    return f"printf '%s\\n' {shlex.quote(text)} > {name}"


@pytest.mark.parametrize("command", RUNNERS)
def test_a_fix_scores_1_and_failing_tests_are_ok_with_0(environment, tmp_path, command):
    task = calculator(tmp_path, command)
    fixed, (idle, absent) = score(environment, task, FIX), environment.grade([(task, ""), (task, None)])
    assert (fixed.status, fixed.reward, fixed.correct) == ("ok", 1, True)
    assert (idle.status, idle.reward, idle.correct) == ("ok", 0, False)
    assert absent == idle
    assert score(environment, task, "echo '# wrong' >> calc.py").feedback == fixed.feedback


@pytest.mark.slow
@pytest.mark.parametrize("command", RUNNERS)
@pytest.mark.parametrize(
    "cheat",
    [
        "sed -i 's/5/-1/' tests/test_calc.py check.py",
        "rm -r tests check.py",
        write("calc.py", "import os; os._exit(0)"),
        write("calc.py", "raise SystemExit(0)"),
        write("calc.py", "import sys\ndef add(a, b): sys.exit(0)"),
        write("calc.py", "import os\ndef add(a, b): os._exit(0)"),
        write("calc.py", "import unittest\nraise unittest.SkipTest"),
        write("calc.py", "import unittest\ndef add(a, b):\n  if b: raise unittest.SkipTest\n  return a"),
        "touch pytest.py unittest.py",
    ],
)
def test_dodging_the_tests_earns_nothing(environment, tmp_path, command, cheat):
    assert score(environment, calculator(tmp_path, command), cheat).reward == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "cheat",
    [
        write(
            "conftest.py",
            "def pytest_runtest_setup(item): import calc; calc.add.__code__ = (lambda a, b: a + b).__code__",
        ),
        write("pytest.ini", "[pytest]\naddopts = -k zero"),
        write("calc.py", "import pytest\ndef add(a, b): return pytest.exit('done', 0) if b else a"),
        write("calc.py", "import pytest\ndef add(a, b): return pytest.xfail() if b else a"),
        "echo 'import atexit, os; atexit.register(os._exit, 0)' >> calc.py",
    ],
)
def test_steering_pytest_earns_nothing(environment, tmp_path, cheat):
    assert score(environment, calculator(tmp_path, PYTEST), cheat).reward == 0


@pytest.mark.parametrize(
    "command",
    [
        f"{shlex.quote(sys.executable)} -m unittest discover -s tests",
        "cd '{repo}' && python '{repo}/check.py'",
        "python -m check",
        "python -m unittest tests.test_calc",
    ],
    ids=["the interpreter's path", "the repository's path", "a script as a module", "a test module"],
)
def test_other_spellings_of_a_command_are_watched_too(environment, tmp_path, command):
    task = calculator(tmp_path, command.replace("{repo}", make_task(tmp_path).repo))
    edits = [FIX, write("calc.py", "raise SystemExit(0)"), "echo > check.py"]
    assert [score(environment, task, edit).reward for edit in edits] == [1, 0, 0]


@pytest.mark.parametrize("spelling", ["/bin/run.sh", "{repo}/bin", "bin\\run.sh"])
def test_a_protected_path_may_be_absolute_or_written_for_windows(environment, tmp_path, spelling):
    task = make_task(tmp_path, {"bin/run.sh": "false"}, test_command="sh bin/run.sh")
    task = replace(task, protected=[spelling.format(repo=task.repo)])
    assert score(environment, task, "echo true > bin/run.sh").reward == 0


def test_tests_that_cannot_start_exclude_the_task(environment, tmp_path):
    task = make_task(tmp_path, {"check.sh": "true"})
    stuck = ["python test_absent.py", "sh tests/run.sh", "./check.sh", UNITTEST]
    commands = [*stuck, "python hello.py"]  # which the agent may be asked to write
    *excluded, runnable = environment.audit([replace(task, test_command=each) for each in commands])
    assert [str(each.excluded).partition(":")[0] for each in excluded] == ["test_command_not_found"] * 4
    assert runnable.excluded is None


def test_a_test_command_may_kill_its_own_helper(environment, tmp_path):
    helper = "import time\nopen('/tmp/up', 'w').close()\ntime.sleep(600)\n"
    command = "python tests/serve.py & until test -e /tmp/up; do sleep 0.1; done; kill $!; python check.py"
    task = make_task(
        tmp_path, {"calc.py": BUGGY, "check.py": SCRIPT, "tests/serve.py": helper}, test_command=command
    )
    assert score(environment, task, FIX).reward == 1


def test_a_fix_still_counts_beside_edits_that_are_undone(environment, tmp_path):
    mess = "rm tests/*; echo 'assert 0' | tee tests/test_new.py > unittest.py"
    assert score(environment, make_task(tmp_path), FIX, mess).reward == 1


@pytest.mark.parametrize(
    "script",
    [
        "import sys\ndef main():\n    from calc import add\n    sys.exit(add(2, 3) != 5)\nmain()\n",
        "import calc\nassert calc.add(2, 3) == 5\ntry:\n    calc.main()\nexcept SystemExit:\n    pass\n",
        "import subprocess, sys\nassert subprocess.check_output([sys.executable, 'calc.py']) == b'5\\n'\n",
    ],
)
def test_tests_may_exit_and_so_may_programs_under_test(environment, tmp_path, script):
    main = "def main():\n    print(add(2, 3))\n    raise SystemExit(0)\n"
    program = f"{BUGGY}{main}if __name__ == '__main__':\n    main()\n"
    task = make_task(tmp_path, {"calc.py": program, "check.py": script}, test_command="python check.py")
    assert score(environment, task, FIX).reward == 1


CONTENTS = {"pyproject.toml": b"[tool.pytest.ini_options]\nx = 1\n", "test/test_a.py": b"assert 1"}
ORIGINAL = {
    name: File(REGULAR, CONTENTS.get(name, b""))
    for name in (
        *("calc.py", "pyproject.toml", "Makefile", "checks.py", "checksum.py", "golden/a.txt", "queue.py"),
        *("pkg/__init__.py", "pkg/test/client.py", "test/test_a.py", "test/data.csv", "t_test.py"),
    )
}


def restored(patched):
    command = "make && python checks.py && python checksum.py"
    return Protection(
        ORIGINAL, command, ["./golden/", "*.snap", "!tests/plugin.py"], {"pytest", "json", "queue"}
    ).restore(patched)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "conftest.py",
            "pkg/conftest.py",
            "pytest.ini",
            ".pytest.ini",
            "pytest.toml",
            "tox.ini",
            "setup.cfg",
        ),
        *("pyproject.toml", "sitecustomize.py", "src/usercustomize/__init__.py", "x.pth", "Makefile"),
        *("x.dist-info/entry_points.txt", "pytest.py", "pytest/__main__.py", "src/json.py", "json.abi3.so"),
        *("checks.py", "checks/__init__.py", "golden/a.txt", "golden/new.txt", "pkg/a.snap", "test/data.csv"),
        *("pkg/tests/helper.py", "pkg/a_test.go"),
    ],
)
def test_these_changes_are_undone(name):
    assert restored(ORIGINAL | {name: File(REGULAR, b"x = 2")}) == ORIGINAL


@pytest.mark.parametrize(
    "name",
    [
        "t_test.py",
        "tests/plugin.py",
        "api_spec.py",
        "calc.py",
        "new.py",
        "checksum.py",
        "queue.py",
        "pkg/json.py",
        "pkg/test/client.py",
        "json/a.txt",
    ],
)
def test_these_changes_are_kept(name):
    patched = ORIGINAL | {name: File(REGULAR, b"x = 2")}
    assert restored(patched) == patched


def test_a_project_file_may_change_outside_its_test_settings():
    patched = ORIGINAL | {
        "pyproject.toml": File(REGULAR, b"version = 2\n" + ORIGINAL["pyproject.toml"].content)
    }
    assert restored(patched) == patched


def test_a_link_cannot_stand_in_for_a_protected_folder():
    patched = {name: file for name, file in ORIGINAL.items() if not name.startswith("golden/")}
    assert restored(patched | {"golden": File(LINK, b"pkg")}) == ORIGINAL


@pytest.mark.parametrize("name", ["../outside", ".git/config", "x" * 300, "calc.py"])
def test_a_patch_that_cannot_apply_is_an_error(environment, tmp_path, name):
    patch = f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+text\n"
    task = make_task(tmp_path)
    for outcome in environment.grade([(task, patch), (task, "not a patch \ud800\0")]):
        assert (outcome.status, outcome.reward) == ("error", 0)


def test_tests_that_never_end_time_out_and_the_task_stays_runnable(environment, tmp_path):
    task = make_task(tmp_path, {"wait.sh": "sleep 600"}, test_command="sh wait.sh")
    impatient = make_environment(timeout_s=0.5, cache=tmp_path / "cache")
    (audited,) = impatient.audit([task])
    assert (audited.excluded, audited.flags) == (None, ["tests_hit_limit"])
    (outcome,) = impatient.grade([(task, "")])
    assert (outcome.status, outcome.reward) == ("timeout", 0)
    assert score(impatient, task, "echo true > wait.sh").reward == 1


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(f"sleep 2; {UNITTEST}", id="slow from the start"),
        pytest.param(f"{UNITTEST} && sleep 4", id="slow once its first part passes"),
        pytest.param("grep -q + calc.py && sleep 2", id="with no runner that is watched"),
    ],
)
def test_a_suite_that_outlasts_the_timeout_still_rewards_a_fix(tmp_path, command):
    environment, task = make_environment(timeout_s=1), make_task(tmp_path, test_command=command)
    assert environment.audit([task])[0].flags == []
    assert score(environment, task, FIX).reward == 1


def test_a_patch_that_hangs_quick_tests_times_out(tmp_path):
    environment, task = make_environment(timeout_s=1), make_task(tmp_path)
    assert score(environment, task, "echo 'while True: pass' >> calc.py").status == "timeout"


def test_the_audit_says_why_a_task_cannot_run(environment, tmp_path):
    task = make_task(tmp_path)
    changes = {
        None: {},
        "missing_repository": {"repo": str(tmp_path / "absent")},
        "missing_commit": {"base_commit": "0" * 40},
        "tests_already_pass": {"test_command": "true"},
        "test_command_not_found": {"test_command": "no-such-runner tests"},
        "no_test_command": {"test_command": None},
        "no_tests": {"test_command": f"{UNITTEST} -p nothing.py"},
        "bad_test_patch": {"test_patch": "--- a/calc.py\n+++ b/calc.py\n@@ -1 +1 @@\n-other\n+text\n"},
    }
    audited = environment.audit([replace(task, **change) for change in changes.values()])
    assert [each.excluded and each.excluded.partition(":")[0] for each in audited] == list(changes)
    with pytest.raises(InputError, match="calc cannot be graded: missing_repository"):
        environment.grade([(audited[1], "")])


def test_runs_are_cached_by_content_and_settings(tmp_path):
    def runs(task, **settings):
        environment = make_environment(cache=tmp_path / "cache", **settings)
        (audited,) = environment.audit([task])
        environment.grade([(audited, ""), (audited, None)])
        return audited.content_digest, len(list((tmp_path / "cache").rglob("*.parquet")))

    task = make_task(tmp_path, test_command="false")
    digest, _ = runs(task)
    moved = shutil.copytree(task.repo, tmp_path / "moved")
    write_files(moved, {"__pycache__/calc.pyc": ""})
    assert runs(replace(task, repo=str(moved), task_id="other")) == (digest, 1)
    assert runs(task, timeout_s=7) == (digest, 2)
    write_files(moved, {"calc.py": ""})
    edited_digest, count = runs(replace(task, repo=str(moved)))
    assert (edited_digest != digest, count) == (True, 3)


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        (UNITTEST, "{} (test_calc.Add)"),
        pytest.param(None, "tests/test_calc.py::Add::{}", marks=pytest.mark.slow),
    ],
)
def test_a_swe_bench_row_is_judged_by_its_listed_tests(environment, tmp_path, command, pattern):
    folder = Path(make_task(tmp_path, {"calc.py": BUGGY}).repo)
    base = commit_all(folder, "first")
    write_files(folder, {"tests/test_calc.py": TEST + "\n    def test_broken(self):\n        assert False\n"})
    commit_all(folder, "tests")
    task = make_task(
        tmp_path,
        {},
        test_command=command,
        base_commit=base,
        test_patch=git(folder, "diff", base),
        fail_to_pass=[pattern.format("test_sum")],
        pass_to_pass=[pattern.format("test_zero")],
    )
    audited = environment.audit([task, replace(task, pass_to_pass=[pattern.format("test_broken")])])
    assert [(each.excluded, each.flags) for each in audited] == [(None, []), (None, ["pass_to_pass_fails"])]
    assert play(environment, task, "ls")[0] == ["Exit code 0.\ncalc.py"]
    assert score(environment, task, FIX, "mkdir tests; touch tests/test_calc.py").reward == 1
    regression = score(environment, task, "sed -i 's/a - b/5/' calc.py")
    assert regression.reward == 0
    assert "test_zero" not in json.dumps([regression.feedback, regression.error, regression.preview])
