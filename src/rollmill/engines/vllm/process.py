"""The server's process and its log."""

import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import InfrastructureError
from rollmill.engines.vllm import warden
from rollmill.store.secrets import masked

TAIL_LINES, LINE_CHARACTERS, SEARCHED_BYTES = 15, 400, 16 << 20
# What vLLM puts before a line: the process, then the level, time and place of a log record.
_PREFIX = re.compile(r"^(\([^)]*pid=\d+\) ?)*((?P<level>[A-Z]+) [\d: -]+\[[^]]*\] ?)?")
_RAISED = re.compile(r"[\w.]*(Error|Exception)(: |$)")
_COMPILER_ERROR = re.compile(r"\bfatal( error)? ?: ")
CAUSES, CAUSE_CHARACTERS = 3, 1000


@dataclass(frozen=True)
class Process:
    warden: subprocess.Popen[bytes]
    log: Path
    log_start: int

    def require_running(self) -> None:
        if (status := self.warden.poll()) is not None:
            killed = ", as when memory runs out" if status == 128 + signal.SIGKILL else ""
            raise self.failure(f"exited with status {status}{killed}")

    def failure(self, problem: str) -> InfrastructureError:
        content = b""
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(self.log_start, self.log.stat().st_size - SEARCHED_BYTES))
            content = file.read()
        text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", content.decode(errors="replace"))
        lines = [line for line in text.splitlines() if line.strip()]
        causes = [f"    {cause[:CAUSE_CHARACTERS]}" for cause in _causes(lines)[:CAUSES]]
        tail = [f"    {line[:LINE_CHARACTERS]}" for line in lines[-TAIL_LINES:]]
        opening = f"vLLM {problem}.{' Its first errors:' if causes else ''}"
        return InfrastructureError("\n".join([opening, *causes, f"The end of {self.log}:", *tail]))


def _causes(lines: list[str]) -> list[str]:
    """A worker's own exception comes long before the one that vLLM ends with, which only points back."""
    causes = []
    for line in lines:
        prefix = _PREFIX.match(line)
        if prefix is None or prefix["level"] in ("DEBUG", "INFO", "WARNING"):  # those it has survived
            continue
        if _RAISED.match(said := line[prefix.end() :]) or _COMPILER_ERROR.search(said):
            causes.append(said.strip())
    return list(dict.fromkeys(causes))


@contextmanager
def running(command: list[str], environment: Mapping[str, str], log: Path, lease: int) -> Iterator[Process]:
    """Stops the server without awaiting anything, so that a second cancellation cannot cut that short."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab", buffering=0) as output:
            named = {
                flag: value
                for flag, value in itertools.pairwise(command)
                if flag.endswith(("-token", "-key"))
            }
            named |= dict(word.split("=", 1) for word in command if "=" in word)
            output.write(os.fsencode(f"$ {masked(shlex.join(command), named)}\n"))
            log_start = output.tell()
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", warden.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                env=environment,
                pass_fds=[lease],
                start_new_session=True,  # a signal to the job's group must leave the warden to clean up
            )
    except OSError as error:
        raise InfrastructureError(f"Cannot start vLLM with its log at {log}: {error}.") from None
    try:
        yield Process(child, log, log_start)
    finally:
        group, _ = child.communicate()
        if child.returncode < 0 and group:  # the warden itself was killed
            with suppress(ProcessLookupError):
                os.killpg(int(group), signal.SIGKILL)
