"""Whether bash tasks can run on this machine."""

import shutil

from rollmill.core.config.sandbox import Sandbox
from rollmill.core.errors import InfrastructureError
from rollmill.environments.bash.workspace import Workspace


def check_sandbox(sandbox: Sandbox) -> None:
    """Runs one command, or says what is missing and how to get it."""
    if shutil.which("git") is None:
        raise InfrastructureError("Bash tasks need git, which is not on PATH. Install it: `apt install git`.")
    with Workspace(sandbox) as workspace:
        workspace.start({})
        result = workspace.run("python -c pass", timeout_s=120)
    if not result.succeeded:
        raise InfrastructureError(f"Python does not run in the sandbox: {result.output.strip()}")
