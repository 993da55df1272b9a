"""Python functions from their docstrings, as in HumanEval. The docstring's examples are the public tests."""

import ast
import re
from contextlib import suppress

from rollmill import Environment, run_tests


class HumanEval(Environment):
    inputs = ("prompt",)  # the hidden tests and the published solution stay in the target

    def extract(self, reply):
        """The last block of code that defines a function. A reply that was cut off leaves its block open."""
        blocks = re.findall(r"^```\w*\n(.*?)(?:^```|\Z)", reply, re.DOTALL | re.MULTILINE) or [reply]
        return next((code for code in reversed(blocks) if "def " in code), blocks[0]).rstrip() or None

    def score(self, task, answer):
        hidden = f"{task.target['test']}\ncheck({task.target['entry_point']})"
        return float(self.run(task, answer, hidden).passed)

    def feedback(self, task, answer):
        public = examples(task.inputs["prompt"], task.target["entry_point"])
        result = self.run(task, answer, public)
        # A few docstrings have a wrong example, which the published solution fails too.
        if result.passed or not self.run(task, task.target["canonical_solution"], public).passed:
            return "No example failed."
        return result.output

    def run(self, task, code, tests):
        """The prompt holds imports and helpers. The tests get their own, which the code cannot redefine."""
        prompt, name = task.inputs["prompt"], task.target["entry_point"]
        tests = f"{prompt}\nfrom solution import {name}\n{tests}"
        return run_tests(f"{prompt}\n{code}", tests, sandbox=self.setup.sandbox)


def examples(prompt, name):
    """Assertions from the likes of `add(1, 2) => 3`, or from a call with its result on the next line."""
    tests = [f"assert callable({name})"]
    for call, result in re.findall(rf"({name}\(.*\)) *(?:\n|[-=]+>|==?|➞|[#\w ]*returns?) *(.+)", prompt):
        with suppress(SyntaxError, ValueError):
            tests.append(ast.unparse(ast.parse(f"assert {call} == {ast.literal_eval(result)!r}")))
    return "\n".join(tests)
