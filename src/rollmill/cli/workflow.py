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


def readable_config(path: Path) -> Path:
    """Snakemake reads only UTF-8, and names neither the line nor the cause of a YAML error."""
    from rollmill.core.config.loading import read_settings
    from rollmill.core.ids import digest
    from rollmill.core.text import read_text

    read_settings(path)
    content = read_text(path).encode()
    if content == path.read_bytes():
        return path
    copy = Path(".snakemake/rollmill") / f"{digest(content)}.yaml"
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)
    return copy.absolute()
