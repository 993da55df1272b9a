"""The server's process and its log."""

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

TAIL_LINES, LINE_CHARACTERS, SEARCHED_BYTES = 25, 400, 256 << 10
_RAISED = re.compile(r"\b\w+(Error|Exception): ")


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
        lines = [line[:LINE_CHARACTERS] for line in text.splitlines() if line.strip()]
        # A worker's own error comes long before the traceback that vLLM ends with.
        cause = [line for line in lines[:-TAIL_LINES] if _RAISED.search(line)][:1]
        shown = [*cause, *["..."] * len(cause), *lines[-TAIL_LINES:]]
        return InfrastructureError("\n    ".join([f"vLLM {problem}. The end of {self.log}:", *shown]))


@contextmanager
def running(command: list[str], environment: Mapping[str, str], log: Path, lease: int) -> Iterator[Process]:
    """Stops the server without awaiting anything, so that a second cancellation cannot cut that short."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab", buffering=0) as output:
            output.write(os.fsencode(f"$ {shlex.join(command)}\n"))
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
