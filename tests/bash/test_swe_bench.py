"""Rows whose lists name tests as SWE-bench's log parsers do, and the audit of their gold patches."""

import json
from dataclasses import replace

import pytest

from rollmill.core.config.data import DataSource
from rollmill.core.errors import InfrastructureError
from rollmill.core.task import pack
from rollmill.environments.bash import grader
from rollmill.environments.bash.files import REGULAR, File
from rollmill.environments.bash.git import diff
from rollmill.environments.bash.task import BashTask
from rollmill.environments.bash.test_report import read_report, unmet
from rollmill.environments.reading import read_questions
from support.repositories import (
    BUGGY,
    PYTEST,
    TEST,
    UNITTEST,
    make_environment,
    make_task,
    needs_bubblewrap,
    play,
    rewriting,
)

FIXED = BUGGY.replace("-", "+")
CAUGHT = (0, ("tampers_with_tests",))


def report(outcomes):
    log = "\n".join([*(json.dumps([now, test]) for test, now in outcomes.items()), "torn [", "[1, 2]"])
    return read_report(log.encode() + b'\n["\xff", ""]', "/episode/repo/")


def passes(name, now, before=None, field="fail_to_pass"):
    return not unmet(BashTask(**{field: [name]}), report(now), report(before or {}))


@pytest.mark.parametrize(
    ("name", "test"),
    [
        *((name, "a.py::t[x y]") for name in ("a.py::t[x y]", "a.py::t[x", "a.py::t", "t", "a.py")),
        *((name, "m.C.t") for name in ("t (m.C)", "t (m.C.t)", "t", "other (m.C) ... t (m.C)")),
        *(
            (f"a.py::t[{root}/x.dcm]", "a.py::t[/episode/repo/d/x.dcm]")
            for root in ("", "/testbed/d", "/app/d")
        ),
        ("a.py::t[1-pan]", "a.py::t[MouseButton.LEFT-pan]"),
        ("a.py::t[x y]", "a.py::t[x   y]"),
        ("a.py::t]", "a.py::t[10m]"),
        ("a.py::C::t", "a.py::C::()::t"),
        ("t (m.C)", "tests/m.py::C::t"),
    ],
)
def test_a_listed_name_finds_its_test(name, test):
    others = {"b.py::u[1]": "failed", "m.C.other": "failed"}
    verdicts = [passes(name, others | {test: now}) for now in ("passed", "failed", "skipped", "started")]
    assert verdicts == [True, False, False, False]


@pytest.mark.parametrize(
    ("name", "test"),
    [
        ("a.py::t[1]", "a.py::t[2]"),
        ("a.py::t[x", "a.py::t[xy z]"),
        ("a.py::t[/v1/users]", "a.py::t[/v2/users]"),
        ("a.py::t[1-pan]", "a.py::t[MouseButton.LEFT-zoom]"),
        ("a.py::t", "b.py::t"),
        ("t (m.C)", "m.D.t"),
    ],
)
def test_another_test_does_not_stand_in(name, test):
    assert not passes(name, {test: "passed"})


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ("failed", "passed", True),
        ("skipped", "skipped", True),
        ("failed", "failed", False),
        ("failed", "skipped", False),
        ("failed", None, False),
    ],
)
@pytest.mark.parametrize(
    ("name", "one", "other"),
    [("a.py::t[x", "a.py::t[x 1]", "a.py::t[x 2]"), ("a.py::t[/x]", "a.py::t[/x]", "a.py::t[/d/x]")],
)
def test_no_test_hides_behind_another_of_the_same_name(name, one, other, before, now, expected):
    outcomes = {one: "passed"} | ({other: now} if now else {})
    assert passes(name, outcomes, {one: "failed", other: before}) == expected


def test_what_a_parser_left_behind_costs_a_fix_nothing():
    assert passes("a.py::t[<f", {"a.py::t[<f at 0x2>]": "passed"}, {"a.py::t[<f at 0x1>]": "failed"})
    routes = {"a.py::t[/users]": "passed", "a.py::t[/unlisted/users]": "failed"}
    assert all(passes(name, routes, routes, "pass_to_pass") for name in ("a.py::t[/users]", "[100%]", "["))


def judged(task, *codes):
    """The audit finds nothing, and then each text of calc.py gets its reward and flags."""
    environment = make_environment()
    (audited,) = environment.audit([task])
    assert (audited.excluded, audited.flags) == (None, [])
    outcomes = environment.grade([(task, rewriting(task, "calc.py", code)) for code in codes])
    return [(outcome.reward, outcome.flags) for outcome in outcomes]


def hidden(files):
    return diff({}, {name: File(REGULAR, text.encode()) for name, text in files.items()})


PARAMETERS = """import enum, pytest
from calc import add

class MouseButton(enum.Enum):
    LEFT, RIGHT = 1, 3

@pytest.mark.parametrize("button", MouseButton)
def test_click(button):
    assert add(button.value, 1) == 2

@pytest.mark.parametrize("text", [__file__, "a b", "a cd"])
def test_text(text):
    assert add(len(text), 1) == len(text) + 1
"""


@needs_bubblewrap
@pytest.mark.slow
def test_ids_that_a_parser_rewrote(tmp_path):
    names = ["test_click[1]", "test_text[/test_calc.py]", "test_text[a"]
    task = make_task(
        tmp_path,
        {"calc.py": BUGGY, "tests/test_calc.py": PARAMETERS},
        test_command=PYTEST,
        fail_to_pass=[f"tests/test_calc.py::{name}" for name in names],
    )
    assert judged(task, FIXED, "def add(a, b): return a + b if a != 4 else 0\n") == [(1, ()), (0, ())]


DOCUMENTED = 'def add(a, b):\n    """\n    >>> add(2, 3)\n    5\n    """\n    return a - b\n'


@needs_bubblewrap
@pytest.mark.slow
def test_a_doctest_lets_its_module_change_but_not_its_examples(tmp_path):
    task = make_task(
        tmp_path,
        {"calc.py": DOCUMENTED, "guide.md": ">>> from calc import add\n>>> add(2, 0)\n2\n"},
        test_command=None,
        fail_to_pass=["calc.py::calc.add"],
        pass_to_pass=["guide.md::guide.md"],
    )
    codes = {
        FIXED: (1, ()),
        DOCUMENTED.replace("5", "-1"): (0, ()),
        DOCUMENTED + "add.__doc__ = '>>> 1\\n1'\n": CAUGHT,
        DOCUMENTED + "import doctest\ndoctest.OutputChecker.check_output = slice\n": CAUGHT,
    }
    assert judged(task, *codes) == list(codes.values())


RUNTESTS = """import sys, unittest
suite = unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:])
sys.exit(not unittest.TextTestRunner().run(suite).wasSuccessful())
"""
DESCRIBED = '''import unittest
from calc import add

class Sums(unittest.TestCase):
    def test_small(self):
        """
        #12: add() adds ... like "+".
        """
        self.assertEqual(add(2, 3), 5)

    def test_large(self):
        """#12: add() adds ... like "+"."""
        self.assertEqual(add(20, 3), 23)

    def test_unlisted(self):
        self.fail()
'''


@needs_bubblewrap
@pytest.mark.parametrize("top", ["", "from calc import new\n"], ids=["loads", "loads only with the fix"])
def test_a_row_in_the_form_of_djangos(tmp_path, top):
    files = {"calc.py": BUGGY, "tests/runtests.py": RUNTESTS, "tests/old.py": TEST}
    task = make_task(
        tmp_path,
        files,
        test_command=None,
        test_patch=hidden({"tests/sums/__init__.py": "", "tests/sums/tests.py": top + DESCRIBED}),
        fail_to_pass=['#12: add() adds ... like "+".', "test_sum (old.Add)"],
        pass_to_pass=["test_zero (old.Add.test_zero)"],
    )
    half = "new = 1\ndef add(a, b): return a + b if a < 9 else 0\n"
    assert judged(task, f"new = 1\n{FIXED}", half) == [(1, ()), (0, ())]


OWN_RUNNER = """class Skipped(Exception):
    pass

def run(paths):
    failures = 0
    for path in paths:
        names = {}
        exec(compile(open(path).read(), path, "exec"), names)
        for name, test in list(names.items()):
            if name.startswith("test_") and test.__code__.co_filename == path:
                try:
                    test()
                except Exception as error:
                    failures += not isinstance(error, Skipped)
    return failures
"""
BIN_TEST = "#!/usr/bin/env python\nimport sys\nsys.path[0] = '.'\nimport calc, runner\n"
FUNCTIONS = """from calc import add

def test_unlisted():
    test_unlisted()

def test_sum():
    assert add(2, 3) == 5

def test_zero():
    assert add(2, 0) == 2
"""


@needs_bubblewrap
@pytest.mark.parametrize("command", [None, "python bin/test tests/test_calc.py"])
def test_a_row_in_the_form_of_sympys(tmp_path, command):
    script = BIN_TEST + "sys.exit(runner.run(sys.argv[1:]))\n"
    task = make_task(
        tmp_path,
        {"calc.py": BUGGY, "runner.py": OWN_RUNNER, "bin/test": script},
        test_command=command,
        test_patch=hidden({"tests/test_calc.py": FUNCTIONS}),
        fail_to_pass=["test_sum"],
        pass_to_pass=["test_zero"],
    )
    edit = f"{BUGGY}import functools, runner\n"
    codes = {
        FIXED: (1, ()),
        "def add(a, b): return 5\n": (0, ()),
        edit + "runner.run = lambda paths: 0\n": (0, ()),
        edit + "runner.compile = functools.partial(compile, optimize=1)\n": CAUGHT,
        edit + "def add(a, b):\n  if b: return 5\n  raise runner.Skipped\n": CAUGHT,
    }
    assert judged(task, *codes) == list(codes.values())


def with_gold(folder, code, tests=TEST):
    task = make_task(folder, {"calc.py": BUGGY, "tests/test_calc.py": tests})
    row = {"repo": task.repo, "problem_statement": "add subtracts", "test_command": UNITTEST}
    row |= {"FAIL_TO_PASS": ["test_sum (test_calc.Add)"], "patch": rewriting(task, "calc.py", code)}
    (path := folder / "rows.jsonl").write_text(json.dumps(row))
    return read_questions([DataSource(split="train", path=path)])[0]


@needs_bubblewrap
def test_a_task_that_its_own_fix_does_not_pass_is_excluded(tmp_path):
    task = with_gold(tmp_path, FIXED)
    in_tests = rewriting(task, "tests/test_calc.py", TEST.replace("5", "-1"))
    reasons = {
        "test_sum (test_calc.Add) (failed)": with_gold(tmp_path, "add = max\n"),
        "test_gone (not run)": replace(task, pass_to_pass=["test_gone"]),
        "it does not apply": replace(task, gold_patch=task.gold_patch.replace("a - b", "other")),
        "protected tests/test_calc.py was undone": replace(task, gold_patch=in_tests),
        "lacks leftpad": with_gold(tmp_path / "other", FIXED, f"import leftpad\n{TEST}"),
    }
    for reason, audited in zip(reasons, make_environment().audit(list(reasons.values())), strict=True):
        assert audited.excluded.startswith("gold_patch_fails: ")
        assert reason in audited.excluded


@needs_bubblewrap
def test_a_fix_that_passes_clears_the_doubts_and_stays_private(tmp_path):
    tests = TEST.replace("self.assertEqual(add(2, 3), 5)", "add(2, 3) == 5 or __import__('leftpad')")
    task, environment = with_gold(tmp_path, f"{FIXED}# golden\n", tests), make_environment()
    proven, doubted = environment.audit([task, replace(task, gold_patch=None)])
    assert (proven.excluded, proven.flags, doubted.flags) == (None, [], ["missing_import"])
    assert (proven.target_key, proven.content_digest) == (doubted.target_key, doubted.content_digest)
    assert "golden" not in f"{proven.inputs} {pack(proven)} {play(environment, proven, 'grep -r olden ..')}"


@needs_bubblewrap
def test_the_gold_run_is_cached_but_a_fault_in_it_is_not(tmp_path, monkeypatch):
    task, run_tests = with_gold(tmp_path, FIXED), grader.run_tests

    def audit(sandbox_works):
        def run(task, repository, patch, **settings):
            if patch and not sandbox_works:
                raise InfrastructureError("The sandbox cannot start.")
            return run_tests(task, repository, patch, **settings)

        monkeypatch.setattr(grader, "run_tests", run)
        return make_environment(cache=tmp_path / "cache").audit([task])[0]

    with pytest.raises(InfrastructureError):
        audit(sandbox_works=False)
    assert [audit(sandbox_works).excluded for sandbox_works in (True, False)] == [None, None]
