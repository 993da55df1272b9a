"""Tasks that run in an image of their own."""

import json
import os
import re
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollmill.core.config.data import DataSource
from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import ConfigError, InfrastructureError, InstallationError
from rollmill.environments import loader
from rollmill.environments.base import Setup
from rollmill.environments.bash.image import stored_image
from rollmill.environments.bash.sandbox import Workspace
from rollmill.environments.reading import read_questions
from rollmill.store.cache import namespaces, remove
from support.images import (
    CONDA,
    LIBRARY,
    build,
    busybox,
    copy,
    entry,
    link,
    needs_images,
    python,
    running_registry,
)
from support.repositories import BUGGY, FIX, TEST, commit_all, git, play, score, write_files
from support.waiting import wait_until

pytestmark = needs_images

SCRIPTS = {"app/greet.sh": "echo helo\n", "app/check.sh": '[ "$(sh greet.sh)" = "$GREETING" ]\n'}
SPELL = "sed -i s/helo/hello/ greet.sh"
FIXED = BUGGY.replace("-", "+")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with (
        running_registry(tmp_path_factory.mktemp("registry")) as registry,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in registry.variables.items():
            patch.setenv(name, value)
        yield registry


def small(folder, *more, name="image", **settings):
    return build(
        folder / name, busybox(), SCRIPTS, *more, **{"env": ["GREETING=hello"], "workdir": "/app"} | settings
    )


def environment_in(folder, **sandbox):
    setup = Setup(sandbox=Sandbox(**sandbox), cache=folder / "cache", image_cache=folder / "cache")
    return loader.make_environment("bash", None, setup)


def read(folder, *rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_questions([DataSource(split="train", path=path)])


def audited(folder, *images, **fields):
    """As a run would: the fetch, and then the audit."""
    rows = [
        {"issue": "It is misspelt.", "test_command": "sh check.sh", "image": each} | fields for each in images
    ]
    environment, tasks = environment_in(folder), read(folder, *rows)
    environment.fetch_images(tasks, lambda fetch: fetch(tasks))
    return environment.audit(tasks)


def stored(folder):
    return [each for each in namespaces(folder / "cache") if each.is_image]


def test_an_image_without_python_or_bash_gives_its_variables_and_its_repository(tmp_path):
    small(tmp_path)
    (task,), environment = audited(tmp_path, "oci:image:v1"), environment_in(tmp_path)
    assert (task.excluded, task.flags) == (None, [])
    seen, _ = play(
        environment, task, "pwd; echo $GREETING; whoami; which python python3 bash; ls", "true && submit"
    )
    assert seen == ["Exit code 0.\n/app\nhello\nagent\ncheck.sh\ngreet.sh", None]
    assert [score(environment, task, edit).reward for edit in (SPELL, "echo true > check.sh")] == [1, 0]
    assert play(environment_in(tmp_path, env={"GREETING": "hi"}), task, "echo $GREETING")[0] == [
        "Exit code 0.\nhi"
    ]


@pytest.mark.parametrize("workdir", ["/app", ""])
def test_a_local_repository_takes_the_place_of_the_working_directory(tmp_path, workdir):
    write_files(tmp_path / "mine", {"greet.sh": "echo helo #mine\n", "check.sh": SCRIPTS["app/check.sh"]})
    environments = {"app/.venv/pyvenv.cfg": "", "app/.venv/bin/tool": "#!/bin/sh\necho tool\n"}
    (task,) = audited(tmp_path, small(tmp_path, environments, workdir=workdir), repo="mine")
    environment = environment_in(tmp_path)
    seen, patch = play(environment, task, "cat greet.sh; /app/.venv/bin/tool")
    assert (seen, patch) == (["Exit code 0.\necho helo #mine\ntool"], "")
    assert score(environment, task, SPELL).reward == 1
    assert audited(tmp_path, task.image, repo="mien")[0].excluded.startswith("missing_repository")


def test_the_sandbox_is_as_closed_and_limited_as_without_an_image(tmp_path):
    (task,) = audited(tmp_path, small(tmp_path))
    with Workspace(Sandbox(disk_mb=2, max_processes=12), stored_image(task.image_folder)) as workspace:
        workspace.start({})
        status = workspace.run("grep -h ^Cap /proc/1/status /proc/self/status | grep -v Bnd", 10).output
        assert {line.split()[1] for line in status.splitlines()} == {"0" * 16}
        refused = [
            "touch /bin/new",
            "chroot /tmp true",
            "ls /proc/1/root/",
            "ls /../image",
            f"ls {sys.base_prefix}/lib",
        ]
        refused += [
            f"head -c 1500000 /dev/zero | tee {place}/a {place}/b >/dev/null" for place in (".", "/tmp")
        ]
        assert [each for each in refused if workspace.run(each, 10).succeeded] == []
        assert workspace.run("ls /sys/class/net; grep -c : /proc/net/dev", 10).output.endswith("\n1\n")
        assert workspace.run("sleep 9", 0.2).ending == "timeout"
        assert workspace.run("for n in $(seq 12); do sleep 9 & done; wait", 10).ending == "processes"
        remove(stored(tmp_path)[0])
        with pytest.raises(InfrastructureError, match="pruned while in use"):
            workspace.run("true", 10)


def test_an_odd_image_changes_nothing_outside_and_can_be_pruned(tmp_path):
    write_files(
        outside := tmp_path / "outside", {"passwd": "private", "site-packages/kept": "", "app/kept": ""}
    )
    commit_all(outside, "private")

    def state():
        return {path: (path.lstat().st_mode, path.lstat().st_mtime_ns) for path in outside.rglob("*")}

    before = state()
    odd = {
        name: link(outside)
        for name in ("tmp", "proc", "dev", "etc", "episode", "usr/lib/python3.9/site-packages")
    }
    odd |= {"app/.git": link(outside / ".git"), "app/out": link(outside / "passwd")}
    odd |= {"closed": entry(tarfile.DIRTYPE, 0), "closed/file": "inside", "setuid": entry(mode=0o6755)}
    odd |= {"pipe": entry(tarfile.FIFOTYPE), "disk": entry(tarfile.BLKTYPE)}
    through = {"up": link("../" * 30), f"up{outside}/planted": "", "../../planted": ""}
    tasks = audited(
        tmp_path,
        small(tmp_path, through, odd),
        small(tmp_path, {"w": link(outside)}, name="b", workdir="/w/app"),
    )
    assert tasks[0].excluded is None
    environment = environment_in(tmp_path)
    commands = "cat /closed/file; touch /tmp/a && find / -xdev -type p -o -type b -o -perm -4000"
    seen, _ = play(environment, tasks[0], commands, "cat out")
    assert seen[0] == "Exit code 0.\ninside"
    assert "No such file" in seen[1]
    for namespace in stored(tmp_path):
        remove(namespace)
    assert (stored(tmp_path), state()) == ([], before)


def test_an_image_that_cannot_be_had_or_run_excludes_only_its_tasks(tmp_path, registry):
    unfit = {
        f"{registry.address}/absent:1": "missing_image.*absent:1.*manifest unknown",
        "oci:nowhere:v1": "missing_image.*nowhere",
        "Not A Name": "missing_image.*invalid reference",
        build(tmp_path / "bare", SCRIPTS): "bad_image.*neither bash nor sh",
        small(
            tmp_path, {"bin/bash": b"\x7fELF", "bin/sh": entry()}, name="foreign"
        ): "bad_image.*could not start",
        small(tmp_path, name="proc", workdir="/proc/1"): "bad_image.*/proc/1",
        small(tmp_path, {"loop": link("loop")}, name="loop", workdir="/loop"): "bad_image.*loop of links",
        build(tmp_path / "torn", b"no archive" * 100): "bad_image.*torn",
    }
    *excluded, sound = audited(tmp_path, *unfit, small(tmp_path))
    for task, reason in zip(excluded, unfit.values(), strict=True):
        assert re.match(reason, task.excluded), task.excluded
    assert sound.excluded is None
    assert not [each for each in stored(tmp_path) if "unfinished" in each.label]
    assert audited(tmp_path, registry.push(sound.image, "absent:1"))[0].excluded is None
    assert "nonesuch: not found" in audited(tmp_path, sound.image, test_command="nonesuch")[0].excluded


def test_a_machine_that_cannot_fetch_or_isolate_is_an_error(tmp_path, monkeypatch):
    tasks = read(tmp_path, {"issue": "?", "image": small(tmp_path)})
    with pytest.raises(ConfigError, match="`host` cannot run the image"):
        environment_in(tmp_path, kind="host").audit(tasks)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InstallationError, match="apt install skopeo umoci"):
        environment_in(tmp_path).audit(tasks)


def test_an_image_is_stored_once_under_any_name_and_its_digest_is_in_the_keys(tmp_path, registry):
    image = small(tmp_path)
    copy(image, f"oci-archive:{tmp_path}/image.tar")
    names = [image, "oci-archive:image.tar", tagged := registry.push(image, "once:1"), f"docker://{tagged}"]
    with ThreadPoolExecutor() as threads:  # several jobs at once
        tasks = read(tmp_path, *({"issue": "?", "image": each, "test_command": "false"} for each in names))
        found = list(threads.map(lambda task: environment_in(tmp_path).audit([task])[0], tasks))
    assert (len(stored(tmp_path)), len({task.content_digest for task in found})) == (1, 1)

    registry.push(small(tmp_path, env=["GREETING=helo"]), "once:1")
    for task in audited(tmp_path, image, tagged):
        assert task.content_digest != found[0].content_digest
        assert task.excluded.startswith("tests_already_pass")


def test_a_stored_image_needs_no_registry(tmp_path):
    with running_registry(tmp_path) as gone:
        (first,) = audited(tmp_path, name := gone.push(small(tmp_path), "kept"))
    assert (first.excluded, audited(tmp_path, name)) == (None, [first])


def test_a_killed_fetch_leaves_nothing_that_is_used(tmp_path):
    image = small(tmp_path, {f"many/{n}": "" for n in range(3000)})
    code = "import pathlib, sys; from rollmill.environments.bash.image_store import ImageStore as S\n"
    code += "S(pathlib.Path(sys.argv[1])).fetch(sys.argv[2:])"
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path / "cache", image], start_new_session=True
    ) as job:
        wait_until(lambda: any(tmp_path.glob("cache/images/*/root/many")))
        os.killpg(job.pid, signal.SIGKILL)
    assert stored(tmp_path)[0].label.startswith("unfinished")
    (task,) = audited(tmp_path, image)
    assert play(environment_in(tmp_path), task, "ls /many | wc -l")[0] == ["Exit code 0.\n3000"]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"instance_id": "PyCQA__flake8-12"}, "docker.io/swebench/sweb.eval.x86_64.pycqa_1776_flake8-12"),
        ({"instance_id": "A__b.0123abcd.pr_1"}, "docker.io/swebench/swesmith.x86_64.a_1776_b.0123abcd"),
        (
            {"image_name": "swesmith.x86_64.a__b.0123abcd"},
            "docker.io/jyangballin/swesmith.x86_64.a_1776_b.0123abcd",
        ),
        ({"docker_image": "owner/a__b:V1"}, "owner/a__b:V1"),
        ({"image": " owner/a:1@sha256:00 "}, "owner/a@sha256:00"),
        ({"instance_id": "a__b-1", "repo": "."}, None),
        ({"instance_id": "mine"}, None),
    ],
)
def test_a_row_finds_its_image(tmp_path, row, name):
    (task,) = read(tmp_path, {"issue": "?", "repo": "a/b", "base_commit": "1"} | row)
    assert task.image == (name and f"docker://{name}")


@pytest.fixture(scope="module")
def published(tmp_path_factory, registry):
    """One image under both projects' names. Its history holds the fix, and its tests need what was built."""
    folder = tmp_path_factory.mktemp("published")
    sources = {
        "src/calc.py": BUGGY,
        "src/twice.py": "def twice(a):\n    return 2 * a\n",
        "setup.txt": "plain",
    }
    sources |= {".gitignore": "built.py\nbuild/\n", "tests/test_calc.py": "import built\n"}
    sources["tests/test_twice.py"] = (
        "import built, twice\ndef test_twice():\n    assert twice.twice(3) == 6\n"
    )
    write_files(testbed := folder / "testbed", sources)
    found = {"base": commit_all(testbed, "base")}
    git(testbed, "checkout", "-qb", "later")
    write_files(testbed, {"src/calc.py": FIXED, "tests/test_calc.py": f"import built\n{TEST}"})
    found["later"] = commit_all(testbed, "the fix")
    found |= {part: git(testbed, "diff", found["base"], "--", part) for part in ("src", "tests")}
    git(testbed, "checkout", "-q", "--detach", found["base"])
    write_files(testbed, {"src/twice.py": sources["src/twice.py"].replace("2 *", "2 +")})
    found["bug"] = git(testbed, "diff")
    write_files(testbed, sources | {"setup.txt": "installed\n", "src/built.py": ""})
    write_files(testbed, {"build/twice.py": sources["src/twice.py"], "build/fast.so": bytes(200_000)})
    commit_all(testbed, "SWE-bench")
    git(testbed, "gc", "-q")
    own = {
        f"testbed/{path.relative_to(testbed)}": path.read_bytes()
        for path in testbed.rglob("*")
        if path.is_file()
    }
    own |= {
        "opt/copy/.git": testbed / ".git",
        f"{CONDA}/{LIBRARY}/site-packages/easy-install.pth": "/testbed/src",
    }
    image = build(folder / "image", busybox(), python(), own, env=["PATH=/usr/bin:/bin"], workdir="/testbed/")
    for name in (
        "swebench/sweb.eval.x86_64.acme_1776_calc-1",
        "jyangballin/swesmith.x86_64.acme_1776_calc.0123abcd",
    ):
        registry.push(image, name, "--format=v2s2")
    return folder, found


def swe_bench(published, **more):
    folder, found = published
    row = {
        "instance_id": "acme__calc-1",
        "repo": "acme/calc",
        "base_commit": found["base"],
        "patch": found["src"],
    }
    row |= {"problem_statement": "add subtracts", "test_patch": found["tests"]}
    row |= {
        "FAIL_TO_PASS": ["tests/test_calc.py::Add::test_sum"],
        "PASS_TO_PASS": ["tests/test_calc.py::Add::test_zero"],
    }
    return environment_in(folder).audit(read(folder, row | more))[0]


def test_a_swe_bench_row_uses_the_repository_and_the_environment_in_its_image(published):
    task, environment, later = swe_bench(published), environment_in(published[0]), published[1]["later"]
    assert (task.excluded, task.flags) == (None, [])
    seen, _ = play(
        environment,
        task,
        "which python; cat setup.txt; wc -c < build/fast.so; test -L build/fast.so && git status --short",
        "git log --all --reflog --format=%s; find / -name '*.pack' -not -path '/testbed/.git/*' 2>&-; echo",
        f"git cat-file --batch-all-objects --batch | grep -a 'a + b' || git show {later}",
    )
    assert seen[:2] == [f"Exit code 0.\n/{CONDA}/bin/python\ninstalled\n200000", "Exit code 0.\nStart"]
    assert "bad object" in seen[2]
    assert score(environment, task, f"cd src; {FIX}").reward == 1


def test_the_guards_watch_a_python_that_is_started_by_its_path(published):
    task = swe_bench(
        published, test_command=f"cd /testbed && /{CONDA}/bin/python -m pytest tests/test_calc.py"
    )
    cheats = ["import os; os._exit(0)", "import unittest; unittest.TestCase.assertEqual = lambda *_: None"]
    outcomes = [score(environment_in(published[0]), task, f"echo '{each}' >> src/calc.py") for each in cheats]
    assert [(each.reward, each.flags) for each in outcomes] == [(0, ()), (0, ("tampers_with_tests",))]


def test_another_commit_comes_from_the_images_history_and_keeps_what_was_built(published):
    task = swe_bench(published, base_commit=published[1]["later"], test_patch="")
    assert task.excluded.startswith("tests_already_pass")
    assert swe_bench(published, base_commit="0" * 40).excluded.startswith("missing_commit")


def test_a_swe_smith_row_gets_its_bug_from_its_patch_and_its_tests_are_hidden(published):
    folder, found = published
    row = {"instance_id": "acme__calc.0123abcd.func_basic__1", "repo": "swesmith/acme__calc.0123abcd"}
    row |= {
        "image_name": "jyangballin/swesmith.x86_64.acme_1776_calc.0123abcd",
        "problem_statement": "twice adds",
    }
    row |= {"patch": found["bug"], "FAIL_TO_PASS": ["tests/test_twice.py::test_twice"]}
    environment = environment_in(folder)
    task, other = environment.audit(
        read(folder, row, row | {"instance_id": "x", "patch": found["src"][:-20]})
    )
    assert (task.excluded, task.flags, other.excluded[:9]) == (None, [], "bad_image")
    seen, _ = play(
        environment, task, "ls tests; git status --short; git log -p | grep -F '2 *'; grep -rF '2 *' *"
    )
    assert seen == ["Exit code 1.\ntest_calc.py"]
    assert score(environment, task, "sed -i 's/2 +/2 */' src/twice.py").reward == 1
