"""The docs' configs are valid, their commands exist, and their links lead somewhere."""

import re
import runpy
import shlex
import sys
from unittest import mock

import pytest
import yaml

from rollmill.core.config import load_config, parse_config
from rollmill.environments.loader import Environments
from rollmill.prompts.templates import check_templates
from support.manual import PAGES, blocks
from support.project import CHECKOUT

REFERENCES = runpy.run_path(str(CHECKOUT / "docs/references.py"))
COMMANDS = dict(REFERENCES["all_commands"]())
COMMANDS["rollmill cache"] = COMMANDS["rollmill cache show"]
EXAMPLES = [path for path in sorted(CHECKOUT.glob("examples/**/*.yaml")) if path.name != "solutions.yaml"]


def name(path):
    return str(path.relative_to(CHECKOUT))


def test_the_reference_pages_are_current():
    for page, text in REFERENCES["pages"]().items():
        assert (CHECKOUT / "docs" / page).read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("path", EXAMPLES, ids=name)
def test_example_configs_are_valid(path, monkeypatch):
    config = load_config(path)
    monkeypatch.chdir(path.parent if config.environments else CHECKOUT)
    monkeypatch.setitem(sys.modules, "reasoning_gym", mock.Mock())  # no dependency of ours
    with Environments.of(config) as environments:
        check_templates(
            config, {each.environment: environments[each.environment].inputs for each in config.stages}
        )


@pytest.mark.parametrize(
    "fragment",
    [
        pytest.param(text, id=name(page))
        for page in PAGES
        for text in blocks(page, "yaml")
        if "_target_" not in text
    ],
)
def test_config_fragments_are_valid_over_the_demo(fragment):
    with_every_set = (CHECKOUT / "config.yaml").read_text().replace("# - {", "- {")
    demo, given = yaml.safe_load(with_every_set), yaml.safe_load(fragment)
    named = {stage["model"]: demo["models"]["small"] for stage in given.get("stages", demo["stages"])}
    pairs = {"pairs": []} if "stages" in given else {}
    rounds = {"rounds": 2} if given.keys() & {"train", "arms"} else {}
    parse_config(demo | pairs | rounds | given | {"models": named | given.get("models", {})})


def documented_commands():
    for page in PAGES:
        for block in blocks(page, "sh"):
            for line in re.findall(r"^(?:\$ )?(rollmill .*)", block.replace("\\\n", ""), re.MULTILINE):
                yield pytest.param(line, id=name(page))


@pytest.mark.parametrize("line", list(documented_commands()))
def test_commands_and_their_flags_exist(line):
    words = shlex.split(line, comments=True)
    command = COMMANDS.get(" ".join(words[:3])) or COMMANDS[" ".join(words[:2])]
    flags = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
    if words[1] == "run":
        from snakemake.cli import get_argument_parser

        get_argument_parser().parse_args(words[2:])
    else:
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = (CHECKOUT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in CHECKOUT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
