"""What the audit keeps for a report's reader."""

import re
import typing

from rollmill.core.config.environments import Flag
from rollmill.core.task import Task, pack
from rollmill.environments.loader import explain
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows
from support.project import CHECKOUT


def test_the_golds_result_reaches_no_template_and_no_export(worked):
    task = next(task for task in read_rows(Layout(worked.output).tasks, Task) if task.task_id == "five")
    assert task.shown.gold_result == "golden\n7.5\n(1 row)"
    assert "(1 row)" not in f"{task.inputs} {task.target} {pack(task)}"


def test_every_built_in_flag_and_exclusion_is_explained():
    package = CHECKOUT / "src/rollmill"
    sources = [*(package / "environments").rglob("*.py"), package / "rollout/replay.py"]
    exclusions = {kind for path in sources for kind in re.findall(r'"([a-z]+_[a-z_]+): ', path.read_text())}
    assert len(exclusions) > 10
    kinds = exclusions | {*typing.get_args(Flag), "equals_anything", "tampers_with_tests", "gold_timeout"}
    assert [kind for kind in kinds if explain(kind) == explain("a user's own")] == []
