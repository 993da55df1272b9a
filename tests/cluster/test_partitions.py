"""A profile against the partitions of a cluster with several kinds of node."""

import os

import pytest
import yaml

from rollmill.cli.doctor import profile_requests
from rollmill.core.config import parse_config
from rollmill.core.errors import ConfigError
from rollmill.dag.slurm import JobRequest, Partition, check_requests, partitions
from support.project import CHECKOUT

SINFO = """\
batch*|2-00:00:00|(null)
accel|4:00:00|gpu:a100:4(S:0-1),shard:a100:64(S:0-1)
accel|4:00:00|gpu:2
mixed|infinite|tmpdisk:100G,gpu:v100:1(S:0),gpu:3g.20gb:no_consume:2(S:1)
debug|30:00|gpu:1
"""


@pytest.fixture
def known(tmp_path, monkeypatch):
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\nprintf '{SINFO}'\n")
    refusal = "echo 'sbatch: error: invalid partition specified' >&2; exit 1"
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\ncase "$*" in *=hidden*) ;; *) {refusal};; esac\n')
    for program in ("sinfo", "sbatch"):
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return partitions()


def test_each_partition_has_its_best_nodes_gpus_and_its_time_limit(known):
    assert list(known.values()) == [
        Partition("batch", True, 0, 2880),
        Partition("accel", False, 4, 240),
        Partition("mixed", False, 3, None),
        Partition("debug", False, 1, 30),
    ]


@pytest.mark.parametrize(
    ("partition", "gpus", "minutes", "doubt"),
    [
        ("", 0, 60, None),
        ("accel", 4, 240, None),
        ("debug,mixed", 2, 999, None),
        ("hidden", 8, 999, None),
        ("", 1, 60, "partition batch lacks. Set its slurm_partition in the profile to one of: accel, mixed"),
        ("accel", 8, 60, "So do all."),
        ("accel", 1, 241, "Lower its `runtime` to 240."),
    ],
)
def test_what_a_partition_cannot_give_is_doubted(known, partition, gpus, minutes, doubt):
    doubts = check_requests([JobRequest("generate", partition, gpus, minutes)], known)
    assert [doubt in each for each in doubts] == ([True] if doubt else [])


def test_a_misspelt_partition_is_refused(known):
    with pytest.raises(ConfigError, match=r"`generate` is 'acel'.*Did you mean 'accel'"):
        check_requests([JobRequest("generate", "debug,acel", 1, 10)], known)


def test_a_rules_own_resources_replace_the_profiles_defaults(tmp_path):
    profile = (CHECKOUT / "profiles/slurm/config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(profile.replace("# slurm_partition", "slurm_partition"))
    settings = yaml.safe_load((CHECKOUT / "examples/bird.yaml").read_text())
    settings["models"]["coder"]["gpus"] = 2
    config = parse_config(settings | {"warm_start": {"planner": {"method": "sft"}}})
    assert profile_requests(config, tmp_path) == [
        JobRequest("prepare", "cpu", 0, 60),
        JobRequest("generate", "gpu", 2, 240),
        JobRequest("train", "gpu", 1, 480),
    ]


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (
            {
                "default-resources": ["slurm_partition='cpu'", "runtime=2h"],
                "set-resources": ["generate:slurm_partition=gpu", "grade:runtime=1d"],
            },
            [("prepare", "cpu", 0, 120), ("generate", "gpu", 1, 120), ("grade", "cpu", 0, 1440)],
        ),
        (
            {"set-resources": {"generate": {"slurm_partition": "'a' if attempt < 2 else 'b'"}}},
            [("prepare", "", 0, None)],
        ),
        ({"default-resources": {"clusters": "other", "slurm_partition": "there"}}, []),
    ],
)
def test_other_ways_to_write_a_profile_are_read_or_left_unjudged(tmp_path, profile, expected):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(profile))
    untrained = {"rounds": 1, "train": {}}
    config = parse_config(yaml.safe_load((CHECKOUT / "examples/bird.yaml").read_text()) | untrained)
    assert profile_requests(config, tmp_path) == [JobRequest(*each) for each in expected]
