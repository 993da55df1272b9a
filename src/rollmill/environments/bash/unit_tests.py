"""Python tests on a model's code, as the reward of a user's environment."""

import re
import secrets
from dataclasses import dataclass, replace

import msgspec

from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import InfrastructureError, UserCodeError
from rollmill.environments.bash.files import REGULAR, File, Files
from rollmill.environments.bash.protection import adds_universal_equal
from rollmill.environments.bash.sandbox import Workspace
from rollmill.environments.bash.test_report import TestReport, really_ran
from rollmill.environments.bash.test_run import TestRun, recorded_run, undisturbed

# As `inside/unit.py` has them.
CODE, TESTS, TOKEN, READY = "solution.py", "test_solution.py", "token", "ready for the code"
_COMMAND = "python -c 'from rollmill_recorder.unit import main; main()'"
_DURATION = re.compile(r"^((?:Ran )?\d+ (?:test|passed|failed|skipped|error).*) in [\d.]+s$", re.M)


@dataclass(frozen=True, slots=True)
class TestResult:
    passed: bool
    output: str  # it quotes the tests that failed

    def __bool__(self) -> bool:
        return self.passed


def run_tests(code: str, tests: str, *, timeout_s: float = 10, sandbox: Sandbox | None = None) -> TestResult:
    """Runs Python tests against `code` in the sandbox. They see its names, and may import it as `solution`.

    Tests that cannot run, and a fault of the sandbox, raise an error.
    """
    if not (isinstance(code, str) and isinstance(tests, str)):
        raise TypeError(f"run_tests takes two texts, not {type(code).__name__} and {type(tests).__name__}")
    if adds_universal_equal(_files({CODE: ""}), _files({CODE: code})):
        return TestResult(False, "The code defines an object that equals anything.")
    token = secrets.token_hex()

    def run(code: str) -> TestRun:
        with Workspace(sandbox or Sandbox()) as workspace:
            files = _files({CODE: code, TESTS: tests, TOKEN: token})
            tested = recorded_run(workspace, files, _COMMAND, timeout_s, patched=[CODE], programs=["unit"])
        return msgspec.structs.replace(tested, output=tested.output.replace(f"{workspace.repository}/", ""))

    def passes(tested: TestRun) -> bool:
        outcomes = dict(tested.report.tests)
        got_through = outcomes.pop(token, None) == outcomes.pop(READY, None) == "passed"
        is_sound = tested.ending == "exited" and tested.code == 0 and not _tampers(tested.report)
        return got_through and is_sound and really_ran(replace(tested.report, tests=outcomes), TestReport())

    tested = undisturbed("`run_tests`", run, code, passes)
    if tested.report.tests.get(READY) != "passed":  # the code may have erased the record
        _require_start(run(""))
        tested = undisturbed("`run_tests`", run, code, passes)
    passed = passes(tested)
    said = [_DURATION.sub(r"\1", tested.output).rstrip(), "" if passed else _cause(tested, timeout_s)]
    return TestResult(passed, "\n".join(filter(None, said)))


def _files(texts: dict[str, str]) -> Files:
    return {name: File(REGULAR, text.encode(errors="replace")) for name, text in texts.items()}


def _tampers(report: TestReport) -> bool:
    return bool(report.altered or report.forced or report.doubted)


def _require_start(control: TestRun) -> None:
    state = control.report.tests.get(READY)
    if state == "started" and control.ending == "exited":
        raise UserCodeError(f"The tests given to `run_tests` cannot run: {control.output.strip()[-500:]}")
    if state != "passed":
        cause = control.last_line if control.ending == "exited" else f"it met its limit ({control.ending})"
        raise InfrastructureError(f"The sandbox's Python did not get as far as the tests: {cause}")


def _cause(tested: TestRun, timeout_s: float) -> str:
    """Of a failure that the output does not explain."""
    if tested.ending == "timeout":
        return f"The tests did not finish in {timeout_s:g} s."
    if tested.ending != "exited":
        return f"The tests passed the sandbox's limit on {tested.ending}."
    if _tampers(tested.report):
        return "The code changes how tests are run or judged."
    if tested.report.vanished:
        return f"The process ended before the tests did, with status {tested.code}."
    return "" if tested.code else "No test ran to its end."
