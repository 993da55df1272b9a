"""What of a user's folder reaches the sandbox."""

from pathlib import Path

import pytest

from rollmill.environments.bash.git import working_files
from support.repositories import (
    BUGGY,
    FIX,
    TEST,
    commit_all,
    git,
    make_environment,
    make_task,
    needs_bubblewrap,
    play,
    score,
    write_files,
)

RULES = "local_settings.py\nprivate/\n*.so\nnode_modules/\n_version.py\n.venv\n!tests/fixture.pem\n"
SHOWN = ["calc.py", ".env.example", "tests/fixture.pem", "pkg/fast.so", "pkg/_version.py"]
SHOWN += ["node_modules/left/index.js", "node_modules/.bin/jest"]
HIDDEN = [".env", "app/.env.local", "local_settings.py", "private/clé.txt", "deploy.pem", ".aws/credentials"]
HIDDEN += ["node_modules/left/.npmrc", ".venv/lib/site-packages/numpy.so"]


def copied(folder):
    return {entry.name for entry in working_files(folder)[0]} - {".gitignore"}


@pytest.mark.parametrize("kind", ["plain", "clone", "inside a clone", "*", "repo/", "repo/*"])
def test_ignored_and_secret_files_stay_behind_and_build_products_do_not(tmp_path, kind):
    folder = tmp_path / "repo"
    write_files(folder, dict.fromkeys([*SHOWN, *HIDDEN], "") | {".gitignore": RULES})
    if kind != "plain":
        git(folder if kind == "clone" else tmp_path, "init", "-q")
    if "*" in kind or "/" in kind:  # an outer repository that ignores the folder whole
        write_files(tmp_path, {".gitignore": kind})
    assert copied(folder) == set(SHOWN)


def test_every_rule_of_git_counts_and_a_tracked_file_is_the_repositorys(tmp_path):
    folder = tmp_path / "repo"
    write_files(folder, {"tests/server.key": "", "kept.log": ""})
    commit_all(tmp_path, "start")
    write_files(tmp_path, {".gitignore": "*.log", ".git/info/exclude": "mine.txt"})
    write_files(
        folder, dict.fromkeys(["new.py", "run.log", "mine.txt", "lib/a.py", "lib/token", "lib/.env"], "")
    )
    git(folder / "lib", "init", "-q")
    write_files(folder, {"lib/.git/info/exclude": "token"})
    assert copied(folder) == {"tests/server.key", "kept.log", "new.py", "lib/a.py"}


def test_an_outer_repository_that_lists_what_it_keeps_ignores_the_rest(tmp_path):
    write_files(tmp_path, {".gitignore": "*\n!*/\n!*.py", "repo/calc.py": "", "repo/mine.json": ""})
    git(tmp_path, "init", "-q")
    assert copied(tmp_path / "repo") == {"calc.py"}


@needs_bubblewrap
def test_an_agent_cannot_read_a_key(tmp_path):
    environment, task = make_environment(), make_task(tmp_path)
    write_files(Path(task.repo), {".gitignore": "keys.txt", "keys.txt": "sk-one", ".env": "KEY=sk-two"})
    (seen,), patch = play(environment, task, "cat keys.txt .env calc.py; git log -p")
    assert "def add" in seen and "sk-" not in seen and not patch


@needs_bubblewrap
@pytest.mark.parametrize(("name", "use"), [("data/a.txt", "open('data/a.txt')"), ("made.py", "import made")])
def test_tests_that_need_an_ignored_file_are_flagged_until_git_tracks_it(tmp_path, name, use):
    files = {"calc.py": BUGGY, "tests/test_calc.py": f"{use}\n{TEST}", name: "", ".gitignore": name}
    environment, task = make_environment(), make_task(tmp_path, files)
    commit_all(task.repo, "start")
    assert "missing_file" in environment.audit([task])[0].flags
    git(task.repo, "add", "-f", name)
    environment = make_environment()
    assert environment.audit([task])[0].flags == []
    assert score(environment, task, FIX).reward == 1
