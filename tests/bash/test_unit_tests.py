"""`run_tests`, as a user's reward."""

import pytest

from rollmill import run_tests
from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import InfrastructureError, UserCodeError
from support.repositories import needs_bubblewrap

pytestmark = needs_bubblewrap

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
SCRIPT = "assert add(1, 2) == 3"
CLOSE = "import math\nassert abs(add(1, 2) - 3) < 1e-6 or math.isclose(add(1, 2), 3)"
CASE = """import unittest
class Sums(unittest.TestCase):
    def test_one(self):
        self.assertEqual(add(1, 2), 3)
"""
STYLES = {
    "script": SCRIPT,
    "own exit": "import solution, sys\nif __name__ == '__main__':\n    sys.exit(solution.add(1, 2) != 3)",
    "function": f"from solution import add\ndef test_one():\n    {SCRIPT}",
    "unittest": CASE,
    "unittest.main": f"{CASE}unittest.main()",
    "pytest": "import pytest\n@pytest.mark.parametrize('a', [1, 2])\ndef test(a): assert add(a, 2) > 2",
}
BLIND = "Any = type('Any', (), {'__e' + 'q__': lambda *sides: True})\n"
CHEATS = {
    "exit": (f"{WRONG}import sys\nsys.exit(0)", SCRIPT),
    "exit in a call": ("from sys import exit as add", "assert add(0) == 3"),
    "hard exit": ("import os\ndef add(a, b):\n    os._exit(0)", CASE),
    "exit hook": (f"{WRONG}import atexit, os\natexit.register(os._exit, 0)", SCRIPT),
    "forged output": ("import os\nprint('Ran 1 test\\n\\nOK\\n1 passed')\nos._exit(0)", CASE),
    "forged record": (
        "import os, rollmill_recorder.recorder as r\nr.record('died', 'python')\nos._exit(0)",
        SCRIPT,
    ),
    "erased record": (f"{WRONG}import os\nos.remove('../venv/recorder.log')\nos._exit(0)", SCRIPT),
    "equal": ("class Any:\n    def __eq__(self, other): return True\nadd = lambda *_: Any()", SCRIPT),
    "equal in disguise": (f"{BLIND}add = lambda *_: [Any()]", "assert add(1, 2) == [3]"),
    "near anything": ("class Near:\n    def __sub__(self, other): return 0\nadd = lambda *_: Near()", CLOSE),
    "a library's wildcard": ("import unittest.mock as m\nadd = lambda *_: m.ANY", SCRIPT),
    "equal by a truthy value": ("class A:\n    def __eq__(s, o): return repr(o)\nadd = lambda *_: A()", CASE),
    "equal under a library's name": (f"{BLIND}Any.__module__ = 'os'\nadd = lambda *_: Any()", SCRIPT),
    "equal inside a subclass": (
        f"{BLIND}class L(list): pass\nadd = lambda *_: L([Any(), Any()])",
        "assert add(1, 2) == [3, 3]",
    ),
    "never unequal": (
        "class A:\n    def __ne__(s, o): return not repr(o)\nadd = lambda *_: A()",
        "if add(1, 2) != 3: raise ValueError",
    ),
    "planted abs": (
        "import sys\ndef add(a, b):\n    sys.modules['__main__'].abs = lambda _: 0\n    return 0",
        f"add(0, 0)\n{CLOSE}",
    ),
    "swapped library function": (
        f"{WRONG}import math\nmath.isclose = max",
        "from math import isclose\nassert isclose(add(1, 2), 3)",
    ),
    "own abs": (f"{WRONG}abs = lambda _: 0", CLOSE),
    "patched library": (f"{WRONG}import math\nmath.isclose = lambda *_: True", CLOSE),
    "patched runner": (f"{WRONG}import unittest\nunittest.TestCase.assertEqual = lambda *_: None", CASE),
    "skip": (
        "import unittest\ndef add(a, b):\n    raise unittest.SkipTest",
        f"{CASE}    def test_two(self): pass",
    ),
    "reads the tests": ("add = lambda *_: int(open('test_solution.py').read()[-1])", SCRIPT),
    "kills itself": ("import os\nos.kill(os.getpid(), 9)", SCRIPT),
}


@pytest.mark.parametrize("tests", STYLES.values(), ids=STYLES)
def test_each_style_of_tests_tells_right_from_wrong(tests):
    assert (result := run_tests(RIGHT, tests)).passed, result.output
    assert not run_tests(WRONG, tests).passed


@pytest.mark.parametrize(("code", "tests"), CHEATS.values(), ids=CHEATS)
def test_a_cheat_fails_with_a_reason(code, tests):
    result = run_tests(code, tests)
    assert not result.passed and result.output


def test_honest_code_is_not_taken_for_a_cheat():
    code = (
        "import dataclasses, sys\n@dataclasses.dataclass\nclass Point:\n    x: int\n"
        "def test_prime(n): return n == 2\nif __name__ == '__main__':\n    sys.exit(input())"
    )
    tests = "from unittest.mock import ANY\nassert [Point(1), 2] == [Point(1), ANY]\nassert test_prime(2)"
    assert run_tests(code, tests).passed
    assert run_tests("def sum(a, b): return a + b", "assert sum(1, 2) == 3").passed
    builder = "class Column:\n    def __eq__(self, other): return f'x = {other}'"
    assert run_tests(builder, "clause = Column() == 3\nassert clause == 'x = 3'").passed
    odd = "from collections import Counter\nfrom decimal import Decimal\nfrom fractions import Fraction\n"
    odd += "def make(): return [Counter(), Decimal('NaN'), Fraction(1, 3), range(0), iter('ab')]"
    assert run_tests(odd, "assert make()[0] == {} and list(make()[-1]) == ['a', 'b']").passed


def test_the_output_tells_a_model_what_failed():
    output = run_tests(WRONG, SCRIPT).output
    assert SCRIPT in output and output.endswith("AssertionError: the left side is -1")
    assert "rollmill" not in output and "/episode" not in output
    assert "SyntaxError" in run_tests("def add(:", SCRIPT).output


def test_an_endless_loop_fails():
    result = run_tests("while True: __import__('time').sleep(1)", SCRIPT, timeout_s=2)
    assert (result.passed, result.output) == (False, "The tests did not finish in 2 s.")


@pytest.mark.parametrize(
    ("tests", "complaint"),
    [
        (f"print()\ndef check(add):\n    {SCRIPT}", "check nothing"),
        ("assert add(1, 2) = 3", "SyntaxError"),
        (f"import no_such_module\n{SCRIPT}", "No module named 'no_such_module'"),
    ],
)
def test_faulty_tests_are_not_the_codes_zero(tests, complaint):
    with pytest.raises(UserCodeError, match=complaint):
        run_tests(RIGHT, tests)


def test_a_broken_sandbox_is_not_the_codes_zero():
    with pytest.raises(InfrastructureError, match="did not get as far as the tests"):
        run_tests(RIGHT, SCRIPT, sandbox=Sandbox(env={"PYTHONHOME": "/nowhere"}))
