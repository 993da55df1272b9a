"""Where the files that ship with rollmill lie: its rules, environments, profile and examples."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def workflow_folder() -> Path:
    """Inside the package for a wheel, and the checkout itself for an editable install."""
    packaged = _PACKAGE / "packaged"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1]
