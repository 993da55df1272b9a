"""Environments by name."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from rollmill.core.config import Config
from rollmill.environments.protocol import Environment


@contextmanager
def open_environment(name: str, config: Config, jobs: int = 1) -> Iterator[Environment]:
    environment: Environment
    if name == "bash":
        from rollmill.environments.bash.environment import BashEnvironment

        environment = BashEnvironment(config.sandbox, config.grading, cache=config.cache_folder, jobs=jobs)
    else:
        from rollmill.environments.sql.environment import SqlEnvironment

        environment = SqlEnvironment(config.grading, cache=config.cache_folder, jobs=jobs)
    with closing(environment):
        yield environment
