"""What a later stage adds to the accuracy, with its interval."""

import re

from support.project import Project, served
from support.scripted_server import ScriptedServer

SOLVED = {"planner": range(4), "fixer": range(1, 16), "polisher": range(1, 16)}


def test_a_gain_is_paired_with_the_stage_before_and_counts_paraphrases_once(tmp_path, summary_of, capsys):
    def reply(model, prompt, seed):
        number = int(re.search(r"number (\d+)", prompt)[1])
        return f"SELECT {number if number in SOLVED[model] else -1}"

    project = Project(tmp_path, train=0, dev=1)
    project.write_questions(
        "dev",
        [
            {"question": f"{verb} number {n}.", "sql": f"SELECT {n}", "db_id": "shop"}
            for n in range(20)
            for verb in ("Say", "Give")
        ],
    )
    with ScriptedServer(reply) as server:
        project.settings["models"] = {name: served(server, name) for name in SOLVED}
        project.settings["stages"] = [{"name": name, "model": name, "prompt": "planner"} for name in SOLVED]
        config = project.grow("all")
    planner, fixer, polisher = (stage["gain"] for stage in summary_of(config)["trees"][0]["stages"])
    assert planner is None
    counts = [fixer[key] for key in ("difference", "finding", "tasks", "clusters", "improved", "worsened")]
    assert counts == [11 / 20, "better", 40, 20, 24, 2]
    assert fixer["interval"] == [0.3, 0.8]  # 1.96 standard errors of 20 clusters are 0.26
    assert (polisher["difference"], polisher["finding"]) == (0, "cannot_tell")

    words = "hanged the accuracy by +55.0 points (95% interval +30.0 to +80.0"
    assert f"In round0/dev, fixer c{words})." in capsys.readouterr().out
    page = " ".join(re.sub("</?b>", "", (config.output / "report.html").read_text("utf-8")).split())
    assert f"C{words}, better)." in page


def test_a_gain_passes_over_a_critique(worked, summary_of):
    (dev,) = [tree for tree in summary_of(worked)["trees"] if tree["tree"] == "round0/dev"]
    _, validator, fixer = (stage["gain"] for stage in dev["stages"])
    assert validator is None
    assert (fixer["difference"], fixer["interval"], fixer["finding"]) == (1 / 8, [0, 1 / 4], "cannot_tell")
