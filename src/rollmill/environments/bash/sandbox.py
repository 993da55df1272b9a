"""The sandbox for one command: to see whether it works here, or for a user's environment."""

import shutil
from collections.abc import Mapping

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.errors import InfrastructureError
from rollmill.environments.bash.files import REGULAR, File
from rollmill.environments.bash.workspace import CommandResult, Workspace


def run_in_sandbox(
    command: str,
    files: Mapping[str, str] | None = None,
    *,
    timeout_s: float = 10,
    sandbox: Sandbox | None = None,
) -> CommandResult:
    """Runs a shell command among `files`, a mapping from paths to text, with no network."""
    with Workspace(sandbox or Sandbox()) as workspace:
        workspace.start(
            {path: File(REGULAR, text.encode(errors="replace")) for path, text in (files or {}).items()}
        )
        return workspace.run(command, timeout_s)


def check_sandbox(sandbox: Sandbox) -> None:
    """Runs one command, or says what is missing and how to get it."""
    if shutil.which("git") is None:
        raise InfrastructureError("Bash tasks need git, which is not on PATH. Install it: `apt install git`.")
    result = run_in_sandbox("python -c pass", timeout_s=120, sandbox=sandbox)
    if not result.succeeded:
        raise InfrastructureError(f"Python does not run in the sandbox: {result.output.strip()}")
