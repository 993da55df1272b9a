from support.cast import by_seed, pipeline, spent
from support.project import Project, question
from support.scripted_server import ScriptedServer


def test_a_family_that_no_stage_samples_still_gives_gold_rows(tmp_path):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, **pipeline(server) | {"pairs": [], "exports": {"gold_sft": ["planner"]}})
        project.settings["stages"] = [project.settings["stages"][0] | {"families": ["sampled"]}]
        project.write_questions(
            "train", [question(1) | {"family": "warm"}, question(2) | {"family": "sampled"}]
        )
        project.grow("all")
    assert spent(server) == {"planner": 2}
    assert [row["family"] for row in project.lines("export/gold/planner.jsonl")] == ["warm", "sampled"]


def test_such_a_family_serves_every_first_stage(tmp_path):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, **pipeline(server) | {"pairs": [], "exports": {"gold_sft": ["b"]}})
        first = project.settings["stages"][0]
        project.settings["stages"] = [first | {"name": name, "families": [name]} for name in "ab"]
        project.write_questions(
            "train", [question(at) | {"family": name} for at, name in enumerate("wab", 1)]
        )
        project.grow("all")
    assert [row["family"] for row in project.lines("export/gold/b.jsonl")] == ["w", "b"]
