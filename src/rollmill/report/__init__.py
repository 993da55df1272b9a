"""What came out of a run: the catalog, the figures, the page and the terminal views."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollmill.report.results import Results

__all__ = ["Results"]


def __getattr__(name: str) -> object:
    """The Snakefile imports this package, and must not wait for DuckDB."""
    if name != "Results":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rollmill.report.results import Results

    return Results
