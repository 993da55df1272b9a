from contextlib import ExitStack, closing

import psutil
import pytest

from rollmill.core.config.environments import Grading
from rollmill.environments.base import Setup
from rollmill.environments.loader import make_environment
from support.shop import make_database, sql_task


@pytest.fixture
def shop(tmp_path):
    return make_database(tmp_path / "données #1 ?50%" / "shop" / "shop.sqlite")


@pytest.fixture
def environment():
    with ExitStack() as opened:

        def open_one(cache=None, jobs=1, **settings):
            setup = Setup(grading=Grading(**settings), cache=cache, jobs=jobs)
            return opened.enter_context(closing(make_environment("sql", None, setup)))

        yield open_one


@pytest.fixture
def grade(shop, environment):
    """Grades answers to one gold query on a fresh environment."""

    def grade_all(gold, *answers, database=shop, **settings):
        with closing(environment(**settings)) as opened:
            return opened.grade([(sql_task(database, gold), answer) for answer in answers])

    return grade_all


@pytest.fixture
def workers():
    """Lists the processes that have started during the test and still run."""
    earlier = set(psutil.Process().children())
    return lambda: [child for child in psutil.Process().children() if child not in earlier]
