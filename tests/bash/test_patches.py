import asyncio
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.environments.bash import git as plumbing
from rollmill.environments.bash.files import EXECUTABLE, LINK, REGULAR, File, overlay
from support.repositories import (
    BUGGY,
    FIX,
    commit_all,
    fenced,
    git,
    make_environment,
    make_task,
    needs_bubblewrap,
    play,
    write_files,
)

pytestmark = needs_bubblewrap


def changed(patch):
    return [line.split(" b/")[-1] for line in patch.splitlines() if line.startswith("diff --git")]


def test_reminders_and_the_ways_to_submit(tmp_path):
    async def episode(*replies):
        async with make_environment().session(make_task(tmp_path)) as session:
            return [await session.step(reply) for reply in replies], await session.answer()

    (idle, plain, bare), patch = asyncio.run(episode("Hmm.", fenced("submit"), "submit"))
    assert (idle.action, patch) == (None, "")
    assert "no command" in idle.observation
    assert plain.observation is bare.observation is None
    (spoken, failed, last), patch = asyncio.run(
        episode(*map(fenced, ["echo submit", "false && submit", f"{FIX} && submit"]))
    )
    assert (spoken.observation, failed.observation) == ("Exit code 0.\nsubmit", "Exit code 1. No output.")
    assert last.observation is None
    assert changed(patch) == ["calc.py"]


def test_every_kind_of_change_survives_git_apply(tmp_path):
    files = {"dos.txt": b"a\r\nb\r\n", "latin.txt": b"caf\xe9\n", "gone": "x", "run.sh": "ls", "kind": "file"}
    task = make_task(tmp_path, files | {".gitattributes": "* text=auto\n", ".gitignore": "*.bin\n"})
    edit = r"""sed -i s/b/c/ dos.txt; echo more >> latin.txt; rm gone kind; chmod +x run.sh; touch empty
    printf '\0\1\377' > new.bin; mkdir kind; printf 'no newline' > 'kind/é "q".txt'; ln -s run.sh link"""
    _, patch = play(make_environment(), task, edit)
    copy = shutil.copytree(task.repo, tmp_path / "copy")
    (copy / ".gitattributes").unlink()
    git(copy, "apply", feed=patch.encode())
    assert (copy / "dos.txt").read_bytes() == b"a\r\nc\r\n"
    assert (copy / "latin.txt").read_bytes() == b"caf\xe9\nmore\n"
    assert (copy / "new.bin").read_bytes() == b"\0\1\xff"
    assert (copy / 'kind/é "q".txt').read_text() == "no newline"
    assert (copy / "link").readlink() == Path("run.sh")
    assert os.access(copy / "run.sh", os.X_OK)
    assert (copy / "empty").exists()
    assert not (copy / "gone").exists()


@pytest.mark.parametrize(
    "mess",
    [
        "rm -rf .git",
        "git commit -qam done && git config diff.external false && echo '* -diff' > .git/info/attributes",
        "mkfifo pipe && chmod 0 calc.py tests .",
        "python -m compileall -q . && mkdir .pytest_cache && touch .pytest_cache/v && git init -q tests",
    ],
)
def test_nothing_else_that_the_agent_does_changes_the_patch(tmp_path, mess):
    (seen,), patch = play(make_environment(), make_task(tmp_path), f"{FIX} && {mess}")
    assert seen.startswith("Exit code 0")
    assert changed(patch) == ["calc.py"]
    assert "-    return a - b\n+    return a + b\n" in patch


def test_a_link_is_recorded_and_never_followed(tmp_path):
    write_files(tmp_path, {"outside/secret": "made-up-secret"})
    links = f"ln -s {tmp_path}/outside folder; ln -sf {tmp_path}/outside/secret calc.py"
    _, patch = play(make_environment(), make_task(tmp_path), links)
    assert "made-up-secret" not in patch
    assert patch.count("new file mode 120000") == 2


def test_a_huge_file_is_left_out_with_a_notice_and_the_fix_still_counts(tmp_path):
    environment, task = make_environment(), make_task(tmp_path)
    _, patch = play(environment, task, f"{FIX}; truncate -s 400M huge.log")
    assert patch.startswith("# 1 left out, as a patch holds at most 10 MB")
    assert environment.grade([(task, patch)])[0].reward == 1


def test_episodes_share_nothing(tmp_path):
    environment, task = make_environment(), make_task(tmp_path)

    async def episode(name):
        async with environment.session(task) as session:
            await session.step(fenced(f"touch {name} /tmp/{name}; {FIX}"))
            return (await session.step(fenced("ls . /tmp"))).observation

    async def both():
        return await asyncio.gather(episode("one"), episode("two"))

    first, second = asyncio.run(both())
    assert (first.count("one"), first.count("two"), second.count("one")) == (2, 0, 0)
    assert (Path(task.repo) / "calc.py").read_text() == BUGGY


def test_a_base_commit_shows_nothing_later(tmp_path):
    folder = Path(make_task(tmp_path).repo)
    write_files(folder, {".gitattributes": "calc.py export-ignore\n"})
    base = commit_all(folder, "first")
    write_files(folder, {"calc.py": "the later solution"})
    commit_all(folder, "second")
    task = make_task(tmp_path, {"untracked": ""}, base_commit=base)
    look = [
        "cat calc.py; ls",
        "git log --all --oneline; git status -s",
        "git cat-file --batch-all-objects --batch",
    ]
    (files, log, objects), _ = play(make_environment(), task, *look)
    assert "a - b" in files
    assert "untracked" not in files
    assert len(log.splitlines()) == 2
    assert "a - b" in objects
    assert "later solution" not in objects


NAMES = st.sampled_from(["a", "a/b", "a b", "é", 'q"\\', "new\nline", "\udcff", "-x", "*", "d/e/f"])
CONTENTS = st.binary(max_size=12) | st.sampled_from(
    [b"a\r\n", b"a\n", b"\ndiff --git a b\n", b"a" * 9000 + b"\0"]
)
FILES = st.builds(File, st.sampled_from([REGULAR, EXECUTABLE]), CONTENTS) | st.just(File(LINK, b"target"))
TREES = st.dictionaries(NAMES, FILES, max_size=5).map(
    lambda files: overlay(files, {"a": files["a"]} if "a" in files else {})
)


@pytest.mark.slow
@settings(max_examples=40)
@given(TREES, TREES)
def test_applying_a_diff_gives_the_tree_it_was_made_from(before, after):
    patch = plumbing.diff(before, after)
    assert (plumbing.apply(before, patch, 10**6) if patch else before) == after
