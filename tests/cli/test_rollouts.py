import json

import pytest

from rollmill.cli.rollouts import Driver
from rollmill.cli.running import templates
from rollmill.core.config import parse_config
from rollmill.core.errors import InputError
from support.cast import by_seed, spent
from support.project import Project, question
from support.scripted_server import ScriptedServer

ROLES = ("planner", "validator", "fixer")


def config_of(hosts, split="eval", **flags):
    off = dict.fromkeys(("validator", "validator_sel", "validator_cond", "fixer"), "")
    usual = {
        "k": dict(zip(ROLES, (4, 2, 1), strict=True)),
        "max_tokens": dict(zip(ROLES, (100, 200, 300), strict=True)),
        "temperature": 0.7,
        "mixed_temp": "",
        "top_p": 0.9,
        "planner_format": "qwen",
        "prompt_dir": None,
    }
    driver = Driver(hosts=off | {"planner": "localhost:1"} | hosts, **usual | flags)
    return parse_config(driver.settings({"split": split, "path": "in.json"}, "1"))


def test_an_unedited_template_in_use_is_pointed_out(tmp_path, capsys):
    templates(tmp_path, mats=True)
    (tmp_path / "validator.jinja").write_text("My wording: {{ question }}")
    config_of({"validator": "localhost:2"}, prompt_dir=tmp_path)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "unified-validator.jinja is in use and still has the built-in wording" in warning


def test_specialists_need_both_hosts_and_then_take_precedence(capsys):
    hosts = {"validator": "localhost:2", "validator_sel": "localhost:3", "fixer": "None"}
    assert [stage.prompt for stage in config_of(hosts).stages] == ["mats/planner", "mats/unified-validator"]
    assert "only together" in capsys.readouterr().err
    config = config_of(hosts | {"validator_cond": "http://localhost:4"})
    assert [(s.name, s.section, s.paired_with) for s in config.stages[1:]] == [
        ("validator_sel", "select", None),
        ("validator_cond", "condition", "validator_sel"),
    ]


def test_format_and_mixed_temperatures_affect_only_the_planner():
    config = config_of({"fixer": "localhost:2"}, planner_format="llama3", mixed_temp="0.5, 1.0")
    assert [model.chat_format for model in config.models.values()] == ["llama3", "qwen"]
    assert [(s.temperatures, s.k, s.max_tokens) for s in config.stages] == [
        ((0.5, 1), 4, 100),
        ((0.7,), 1, 300),
    ]
    with pytest.raises(InputError, match="--mixed_temp"):
        config_of({}, mixed_temp="warm")


def test_pairs_are_built_only_for_the_train_split():
    hosts = {"validator": "localhost:2", "fixer": "localhost:3"}
    assert config_of(hosts).pairs == ()
    assert [(pair_set.name, pair_set.within) for pair_set in config_of(hosts, "train").pairs] == [
        ("planner-indep", "prompt"),
        ("planner-collab", "prompt"),
        ("validator-collab", "prompt"),
        ("fixer", "draft"),
    ]


@pytest.mark.slow
def test_unlabelled_samples_serve_only_to_resume_their_own_run(tmp_path):
    project = Project(tmp_path, train=0)
    rows = [
        question(n) | {"db_path": "databases/shop/shop.sqlite", "schema": {"item": ["id"]}} for n in (1, 2, 3)
    ]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    with ScriptedServer(by_seed, faults=lambda _, body: 400 if body["model"] == "fixer" else None) as server:
        flags = ["rollouts", "--input_file", "in.json", "--output_file", "out/t.jsonl", "--max_questions", 2]
        flags += [
            "--planner_host",
            server.url,
            "--fixer_host",
            server.url,
            "--validator_host",
            "none",
            "--K",
            2,
        ]
        failed = project.rollmill(*flags, check=False)
        assert failed.returncode == 1 and "rollmill templates --mats" in failed.stdout
        assert server.requests[0]["prompt"].startswith("<|im_start|>user\n{'item': ['id']}\n\nQuestion:")
        assert spent(server)["planner"] == 4

        server.faults = ()
        project.rollmill(*flags)
        assert spent(server) == {"fixer": 4}
        lines = [json.loads(line) for line in (tmp_path / "out/t.jsonl").read_text().splitlines()]
        assert [len(line["trajectories"]) for line in lines] == [2, 2]
        assert not (tmp_path / "out/t.jsonl.rollmill/export").exists()

        project.rollmill("templates", "--mats", "prompts")
        again = project.rollmill(*flags, "--prompt_dir", "prompts", "--split", "train")
        assert "wording may differ" not in again.stdout
        assert (tmp_path / "out/t.jsonl.rollmill/export/round0/pairs/planner-indep.jsonl").read_text()
        spent(server)
        project.rollmill(*flags, "--prompt_dir", "prompts", "--split", "train")
        assert spent(server) == {"planner": 4, "fixer": 4}
