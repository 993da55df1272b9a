"""Sample a tree of rollouts, grade it by execution, and turn it into training data."""

# Every job and SQL worker imports this file, so the names below load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rollmill.environments.sql.extraction import extract_sql
    from rollmill.reward import TaskRewarder, load_tasks

__all__ = ["TaskRewarder", "extract_sql", "load_tasks"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'rollmill' has no attribute {name!r}")
    from importlib import import_module

    home = "rollmill.environments.sql.extraction" if name == "extract_sql" else "rollmill.reward"
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
