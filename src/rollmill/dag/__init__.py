"""The rules' files and triggers, and what surrounds a run. None of it imports Snakemake."""

from pathlib import Path

# The environment variables by which the processes of one run talk to each other.
DISPLAY_IS_WANTED = "ROLLMILL_DISPLAY"  # from `rollmill run` to Snakemake
PARENT = "ROLLMILL_PARENT"  # the id of the Snakemake process, here or on a node, that starts the job
JOBS_ARE_WATCHED = "ROLLMILL_WATCHED"  # from Snakemake to its jobs, which then write only to their logs

OFF_GPUS = "off_gpus"  # a resource that tells a generate job that it was submitted without its GPUs

PACKAGE = Path(__file__).resolve().parents[1]


def workflow_folder() -> Path:
    """Where the rules, environments, profile and examples lie: in a wheel, or else in the checkout."""
    packaged = PACKAGE / "packaged"
    return packaged if packaged.is_dir() else PACKAGE.parents[1]
