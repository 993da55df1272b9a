"""Running the jobs in the environments of `envs/`, as `--sdm conda` asks."""

import os
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from rollmill.dag.shipped import workflow_folder


def is_used(workflow: Any) -> bool:
    return any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)


def environment_file(name: str) -> str:
    """The working directory's own, which `rollmill init` writes, or else the one that ships."""
    own = Path("envs", f"{name}.yaml")
    return str(own.absolute() if own.is_file() else workflow_folder() / own)


def lend_rollmill() -> None:
    """The environments hold rollmill's dependencies. Their post-deploy script finds the rest by this.

    So the jobs run the very code that planned them, however it was installed.
    """
    places = (Path(__file__).parents[2], distribution("rollmill").locate_file(""))
    os.environ["ROLLMILL_PATH"] = os.pathsep.join(dict.fromkeys(map(str, places)))
