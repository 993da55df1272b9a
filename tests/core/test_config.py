import copy
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.config import load_config, parse_config
from rollmill.core.config.references import advice
from rollmill.core.errors import ConfigError
from rollmill.core.plan import Plan, Round
from rollmill.dag.preflight import check_inputs
from support.cast import PAIR_SETS
from support.project import CHECKOUT

VALID = {
    "data": [
        {
            "split": split,
            "path": str(CHECKOUT / f"demo/{split}.jsonl"),
            "databases": str(CHECKOUT / "demo/databases"),
        }
        for split in ("train", "dev")
    ],
    "models": {"small": {"model": "some/model"}},
    "stages": [
        {"name": "planner", "model": "small", "prompt": "planner", "k": 4},
        {"name": "validator", "model": "small", "prompt": "validator", "output": "critique", "k": 2},
        {"name": "fixer", "model": "small", "prompt": "fixer", "k": 2},
    ],
    "pairs": PAIR_SETS,
}


def changed(path, value):
    settings = section = copy.deepcopy(VALID)
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
    for part in parents:
        section = section[part]
    section[last] = value
    return settings


def complaint_about(settings):
    with pytest.raises(ConfigError) as raised:
        check_inputs(parse_config(settings))
    return str(raised.value)


@pytest.mark.parametrize(
    ("path", "value", "key", "fix"),
    [
        ("shard", 2, "shard", "Did you mean 'shards'?"),
        ("stages.0.temprature", 1, "stages[0].temprature", "Did you mean 'temperature'?"),
        ("stages.0.K", 1, "stages[0].K", "Did you mean 'k'?"),
        ("stages.1.model", "smal", "stages[1].model", "Did you mean 'small'?"),
        ("pairs.0.stage", "planer", "pairs[0].stage", "Did you mean 'planner'?"),
        ("pairs.2.signal", "reward", "pairs[2].signal", "Use `signal: value`"),
        ("stages.0.k", 0, "stages[0].k", "greater than or equal to 1"),
        ("stages.0.temperature", -1, "stages[0].temperature", "greater than or equal to 0"),
        ("stages.0.temperature", [0.5, -1], "stages[0].temperature[1]", "greater than or equal to 0"),
        ("stages.2.name", "planner", "stages[2].name", "used twice"),
        ("stages.0.name", "../up", "stages[0].name", "only letters"),
        ("stages.0.prompt", "planer", "stages[0].prompt", "Did you mean 'planner'?"),
        ("stages.0.prompt", "gone.jinja", "stages[0].prompt", "Paths start at"),
        ("stages.0.prompt", "fixer", "stages[0].prompt", "nothing above it"),
        ("stages.0.families", ["sqll"], "stages[0].families", "Did you mean 'sql'?"),
        ("stages.2.when", "draft.staus == 'ok'", "stages[2].when", "Did you mean 'status'?"),
        ("stages.2.when", "draft.status in ['eror']", "stages[2].when", "Did you mean 'error'?"),
        ("stages.2.when", "draft.reward < 1", "stages[2].when", "leak the label"),
        ("stages.2.when", "draft.status =", "stages[2].when", "not valid Jinja"),
        ("stages.2.paired_with", "planner", "stages[2].paired_with", "right before"),
        ("data.0.path", str(CHECKOUT / "demo/trian.jsonl"), "data[0].path", "Did you mean 'train.jsonl'?"),
        ("data.1.databases", "nowhere/at/all", "data[1].databases", "Relative paths start at"),
        ("data", {"split": "train"}, "data", "expected a list"),
        ("grading", {"rule": "brid"}, "grading.rule", "'bird'"),
        ("models.small", "some/model", "models.small", "expected a mapping"),
        ("models.small.revision", 1.10, "models.small.revision", "Put it in quotes"),
        ("models.small.model", "tests/step-100", "models.small.model", "there is no folder"),
        ("rounds", 2, "rounds", "Add a `train` section"),
        ("train_seeds", [1, 2], "train_seeds", "there are none"),
    ],
)
def test_a_mistake_gets_one_line_with_its_key_and_fix(path, value, key, fix, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    message = complaint_about(changed(path, value))
    assert message.startswith(f"{key}: ")
    assert fix in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("template", "fix"),
    [
        ("{% if evidence %}{{ evidense }}{% endif %}", "Did you mean 'evidence'?"),
        ("{{ gold_sql }}", "leak the label"),
        ("{{ planner.correct }}", "leak the label"),
        ("{{ fixer.sql }}", "unknown variable 'fixer'"),
        ("{{ question | shout }}", "No filter named 'shout'"),
        ("{schema} {question}", "write {{ schema }}"),
        ("{% include 'other.jinja' %}", "cannot load another"),
        ("a\r\nb\n", "mixes kinds of line end"),
    ],
)
def test_a_bad_template_is_found_before_it_is_used(tmp_path, template, fix):
    (tmp_path / "t.jinja").write_bytes(template.encode())
    assert fix in complaint_about(changed("stages.2.prompt", str(tmp_path / "t.jinja")))


def test_a_date_is_a_label_and_a_tilde_is_home():
    config = parse_config(changed("models.small.revision", date(2026, 1, 2)) | {"cache": "~/cache"})
    assert (config.models["small"].revision, config.cache) == ("2026-01-02", Path.home() / "cache")


def test_two_servers_under_one_label_may_not_get_the_same_prompt():
    server = {"engine": "server", "served_name": "critic", "revision": "1", "chat_format": "qwen"}
    settings = copy.deepcopy(VALID)
    settings["models"] |= {
        name: server | {"url": f"http://localhost:{port}"} for port, name in enumerate("ab", 1)
    }
    settings["stages"][1]["model"] = "a"
    settings["stages"].insert(2, settings["stages"][1] | {"name": "second", "model": "b"})
    assert complaint_about(settings).startswith("models.b.revision: ")


def test_a_tree_past_the_limit_is_refused():
    settings = changed("stages.0.k", 1000)
    settings["stages"][1]["k"] = 1000
    assert "limit is 65,536" in complaint_about(settings)


def test_one_fix_a_critique_is_pointed_out():
    assert advice(parse_config(VALID)) == []
    (note,) = advice(parse_config(changed("stages.2.k", 1)))
    assert note.startswith("pairs[3]") and "within: draft" in note


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = (CHECKOUT / "config.yaml").read_text().replace("output: results", "output: résultats")
    (tmp_path / "c.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "c.yaml").output.name == "résultats"


def test_a_config_that_is_not_unicode_is_refused(tmp_path):
    comments = "# Renée\n".encode() + b"# What\x92s new\n"
    (tmp_path / "c.yaml").write_bytes(comments + (CHECKOUT / "config.yaml").read_bytes())
    with pytest.raises(ConfigError, match=r"c\.yaml, line 2: the byte 0x92 .* as UTF-8\.$"):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: []\nmodels:\n\tsmall: {}", r"c\.yaml, line 3"),
        ("seed: 1\nshards: 2\nseed: 3", r"c\.yaml, line 3.*'seed'"),
        ("- a list", "expected a mapping"),
        ("[" * 5000, "not valid YAML"),
    ],
    ids=["tab", "repeated key", "list", "nested"],
)
def test_broken_yaml_names_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "c.yaml")


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)
PLACES = [
    "data",
    "data.0",
    "models",
    "models.small",
    "stages",
    "stages.0",
    "stages.1.prompt",
    "grading",
    "train",
]


@given(st.sampled_from(PLACES), ANYTHING, st.sampled_from([None, "mats"]))
def test_any_value_anywhere_parses_or_is_blamed_on_its_section(path, value, preset):
    try:
        parse_config(changed(path, value) | {"preset": preset})
    except ConfigError as error:
        assert str(error).startswith((path.partition(".")[0], "stages", "rounds"))


def test_each_seed_goes_on_from_its_own_weights():
    given = VALID | {"rounds": 3, "train": {"planner": {"method": "sft"}}, "train_seeds": [0, 7]}
    plan = Plan(parse_config(given))
    assert [tree.round.name for tree in plan.train_trees] == ["round0", "round1.seed0", "round1.seed7"]
    assert [plan.training_seed(each) for each in plan.rounds] == [100, 0, 7, 0, 7]
    assert [each.previous.name for each in plan.rounds[2:]] == ["round0", "round1.seed0", "round1.seed7"]
    assert [Round.named(each.name) for each in plan.rounds] == plan.rounds
    assert "listed twice" in complaint_about(given | {"train_seeds": [1, 1]})
    fixed = {"planner": {"method": "sft", "trl": {"seed": 1}}}
    assert complaint_about(given | {"train": fixed}).startswith("train.planner.trl.seed")


def test_first_stages_share_pairs_only_if_they_ask_alike():
    first = VALID["stages"][0]
    given = VALID | {
        "rounds": 2,
        "stages": [first | {"families": ["a"]}, first | {"name": "other", "families": ["b"], "k": 9}],
        "pairs": [{"name": "theirs", "stage": "other"}],
        "train": {"planner": {"method": "orpo", "data": "theirs"}},
    }
    assert parse_config(given).train["planner"].data == "theirs"
    given["stages"][1]["system"] = "Be brief."
    assert "no pair set of stage 'planner'" in complaint_about(given)


def test_rounds_and_arms():
    orpo = {"method": "orpo"}
    plan = Plan(
        parse_config(
            VALID
            | {
                "rounds": 3,
                "warm_start": {"planner": {"method": "sft"}},
                "arms": {
                    "a": {"planner": orpo | {"data": "planner-indep"}},
                    "b": {"fixer": orpo | {"data": "fixer"}},
                },
            }
        )
    )
    assert [tree.round.name for tree in plan.train_trees] == ["round0", "round1-a", "round1-b"]
    greedy = [tree.round.name for tree in plan.trees if tree.greedy]
    assert greedy == ["base", "round0", "round1-a", "round1-b", "round2-a", "round2-b"]
    assert plan.trained_for(Round(2, "a"), "planner") == Round(2, "a")
    assert plan.trained_for(Round(2, "b"), "planner") == Round(0)
    assert plan.trained_for(Round(2, "b"), "validator") is None
    assert plan.stage(plan.tree("round0/dev.greedy"), "planner").temperatures == (0,)
