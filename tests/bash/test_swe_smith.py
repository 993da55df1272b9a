"""Rows and branches as SWE-smith's `harness/gather.py` makes them."""

import json

import pytest

from rollmill.core.config.data import DataSource
from rollmill.environments.reading import read_questions
from support.repositories import (
    BUGGY,
    FIX,
    TEST,
    UNITTEST,
    commit_all,
    git,
    make_environment,
    needs_bubblewrap,
    play,
    score,
    write_files,
)

pytestmark = needs_bubblewrap

NAME = "owner__calc.0123abcd"
HIDDEN, SHOWN = f"{NAME}.func_basic__a1", "plain-name"


@pytest.fixture
def clones(tmp_path):
    mirror = tmp_path / "local" / NAME
    write_files(mirror, {"calc.py": BUGGY.replace("-", "+"), "tests/test_calc.py": TEST})
    clean = commit_all(mirror, "Initial commit")
    git(mirror, "checkout", "-qb", SHOWN)
    write_files(mirror, {"calc.py": BUGGY})
    commit_all(mirror, "Bug Patch")
    git(mirror, "checkout", "-qb", HIDDEN)
    git(mirror, "rm", "-qr", "tests")
    commit_all(mirror, "Remove F2P Tests")
    git(mirror, "checkout", "-qb", "clean", clean)
    git(tmp_path, "clone", "-q", mirror, f"remote/{NAME}")
    git(tmp_path, "clone", "-q", "--depth=1", "--no-single-branch", f"file://{mirror}", f"shallow/{NAME}")
    return tmp_path


def audited(repos, instance, **more):
    row = {"instance_id": instance, "repo": NAME, "problem_statement": "add subtracts", "patch": "the bug"}
    row |= {"FAIL_TO_PASS": ["test_sum"], "PASS_TO_PASS": ["test_zero"], "test_command": UNITTEST}
    (path := repos / "rows.jsonl").write_text(json.dumps(row | more))
    return make_environment().audit(read_questions([DataSource(split="train", path=path, repos=repos)]))[0]


@pytest.mark.parametrize("clone", ["local", "remote"])
@pytest.mark.parametrize(("instance", "seen"), [(HIDDEN, "calc.py"), (SHOWN, "calc.py\ntests")])
def test_the_agent_starts_on_the_branch_and_removed_tests_grade_it(clones, clone, instance, seen):
    task, environment = audited(clones / clone, instance), make_environment()
    assert (task.excluded, task.flags) == (None, [])
    assert play(environment, task, "ls")[0] == [f"Exit code 0.\n{seen}"]
    own_tests = "mkdir -p tests; echo > tests/test_calc.py"
    assert [score(environment, task, *edits).reward for edits in ([FIX, own_tests], [own_tests])] == [1, 0]


def test_the_branch_goes_before_a_base_commit(clones):
    assert audited(clones / "remote", HIDDEN, base_commit="clean").excluded is None


def test_a_row_that_cannot_run_says_why(clones):
    assert f"has no branch {HIDDEN}x" in audited(clones / "remote", f"{HIDDEN}x").excluded
    assert "git fetch --unshallow" in audited(clones / "shallow", HIDDEN).excluded
    assert audited(clones / "remote", HIDDEN, problem_statement="").excluded.startswith("no_issue")


def test_the_fix_is_the_rows_patch_in_reverse(clones):
    bug = git(clones / "local" / NAME, "diff", "clean", SHOWN)
    assert audited(clones / "remote", HIDDEN, patch=bug).excluded is None
    assert "test_sum (failed)" in audited(clones / "remote", HIDDEN, patch=bug.replace("a + b", "a")).excluded
