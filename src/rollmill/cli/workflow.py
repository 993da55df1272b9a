"""Finds the packaged workflow and builds the command that runs it."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_SETS_CORES = re.compile(r"-[cj]|--(cores|jobs|profile|executor)(=|$)")


def workflow_folder() -> Path:
    """Inside the package for a wheel, and the checkout itself for an editable install."""
    packaged = _PACKAGE / "packaged"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1]


def snakemake_command(arguments: Sequence[str], configfiles: Sequence[Path] = ()) -> list[str]:
    """Our flags come first, each followed by another flag, so that none swallows a target of the user's."""
    command = [sys.executable, "-m", "snakemake"]
    if configfiles:
        command += ["--configfile", *map(str, configfiles)]
    if not any(_SETS_CORES.match(argument) for argument in arguments):
        command += ["--cores", "all"]
    return [*command, "--rerun-incomplete", "--snakefile", str(workflow_folder() / "Snakefile"), *arguments]
