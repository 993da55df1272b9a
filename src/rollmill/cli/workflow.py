"""Builds the command that runs the packaged workflow."""

import codecs
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from rollmill.dag import DISPLAY_IS_WANTED
from rollmill.dag import workflow_folder as workflow_folder  # users' Snakefiles import it here

_OWN_PROFILE = Path("profiles/default")
_SETS_CORES = re.compile(r"-[cj]|--(cores|jobs|profile|executor)(=|$)")


def snakemake_command(arguments: Sequence[str], configfiles: Sequence[Path] = ()) -> list[str]:
    """Our flags come first, each followed by another flag, so that none swallows a target of the user's."""
    command = [sys.executable, "-m", "snakemake"]
    if configfiles:
        command += ["--configfile", *map(str, configfiles)]
    if not any(_SETS_CORES.match(argument) for argument in arguments):
        command += ["--cores", "all"]
    # Left to itself, Snakemake takes any folder called `default` for a profile, also one of results.
    command += ["--workflow-profile", str(_OWN_PROFILE) if _OWN_PROFILE.is_dir() else "none"]
    command += ["--scheduler", "greedy"]  # the default starts a solver for every choice of jobs
    return [*command, "--rerun-incomplete", "--snakefile", str(workflow_folder() / "Snakefile"), *arguments]


def with_display() -> dict[str, str]:
    """The environment in which the workflow shows its progress, and leaves Snakemake's output in a log."""
    return os.environ | {DISPLAY_IS_WANTED: "1"}


def readable_config(path: Path) -> Path:
    """Snakemake reads only UTF-8, and names neither the line nor the cause of a YAML error."""
    from rollmill.core.config.loading import read_settings
    from rollmill.core.ids import digest
    from rollmill.core.text import read_text
    from rollmill.store.secrets import private_folder

    read_settings(path)
    content = read_text(path).encode()
    if content == path.read_bytes().removeprefix(codecs.BOM_UTF8):
        return path
    private_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # since it may hold keys
    (copy := private_folder() / f"{digest(content)}.yaml").write_bytes(content)
    return copy.absolute()
