"""A run against a real chat server and model. docs/limits.md says how to switch this on."""

import os

import pytest

from rollmill.engines.server.meter import CostLimitError
from rollmill.report.findings import bills
from support.project import Project

URL = os.environ.get("ROLLMILL_CHAT_URL")
pytestmark = [pytest.mark.opt_in, pytest.mark.skipif(not URL, reason="ROLLMILL_CHAT_URL is not set")]


def test_a_real_teacher_is_sampled_counted_stopped_and_resumed(tmp_path):
    name = os.environ.get("ROLLMILL_CHAT_MODEL", "teacher")
    teacher = {"engine": "server", "api": "chat", "url": URL, "served_name": name, "revision": "1"}
    teacher |= {"price": {"input": 1e6, "output": 1e6}, "max_cost": 1}  # one for each token
    (tmp_path / "ask.jinja").write_text("Table item(id, name, price). Write one SQL query. {{ question }}")
    stage = {"name": "planner", "model": "teacher", "prompt": "ask.jinja", "k": 3, "max_tokens": 24}
    project = Project(tmp_path, models={"teacher": teacher}, stages=[stage])
    with pytest.raises(CostLimitError):
        project.grow()
    teacher["max_cost"] = 10_000
    (bill,) = bills(project.grow())
    samples = project.table("round0/train/stages/planner/samples/*")
    assert len(samples) == 6 and samples["text"].n_unique() > 2
    assert set(samples["finish_reason"]) <= {"stop", "length"}
    assert 0 < samples["completion_tokens"].sum() == bill.output_tokens <= 6 * 24
    assert bill.uncounted == 0 and bill.cost == bill.input_tokens + bill.output_tokens
    assert bills(project.grow()) == [bill]
    print(bill.sentence, bill.dropped, *map(repr, samples["text"]), sep="\n")
