"""The memory that this process's job asked a scheduler for."""

_requested_mb: float | None = None


def set_requested_mb(megabytes: float | None) -> None:
    global _requested_mb
    _requested_mb = megabytes


def requested_mb() -> float | None:
    """None outside a workflow's job, and for a job that asked for no amount."""
    return _requested_mb
