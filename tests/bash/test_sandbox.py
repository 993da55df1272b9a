"""The sandbox's promises, tried on files and listeners that each test makes itself."""

import asyncio
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.environments.bash.sandbox import Workspace, check_sandbox
from support.repositories import FIX, fenced, make_environment, make_task, needs_bubblewrap, play, score

pytestmark = needs_bubblewrap


@pytest.fixture(scope="module")
def run():
    with Workspace(Sandbox(memory_mb=100, max_processes=12, disk_mb=2, max_output_bytes=1000)) as workspace:
        workspace.start({})
        yield lambda command, timeout_s=60: workspace.run(command, timeout_s)


def running(marker):
    return [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or ())]


def test_a_listener_on_the_host_is_out_of_reach(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run(f"echo hello > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "refused" in result.output
    assert run("tail -n +3 /proc/net/dev | cut -d: -f1").output.split().count("lo") == 1


def test_tests_may_listen_on_the_sandboxs_own_loopback(run):
    serve = "s = socket.create_server(('localhost', 0)); socket.create_connection(s.getsockname())"
    assert run(f'python -c "import socket; {serve}"').succeeded


def test_a_command_is_not_root_and_has_no_capabilities(run):
    assert run("id -un").output == "agent\n"
    assert set(run("grep ^Cap /proc/self/status | cut -f2").output.split()) == {"0" * 16}
    assert not run("unshare --user true").succeeded


def test_only_named_variables_are_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-secret")
    (seen,), _ = play(make_environment(env={"MODE": "a b"}), make_task(tmp_path), "env")
    assert "made-up-secret" not in seen
    assert "MODE=a b" in seen


def test_files_outside_are_hidden_and_shown_folders_are_read_only(tmp_path):
    shown, private = tmp_path / "tool chain", tmp_path / "private.txt"
    shown.mkdir(mode=0o777)
    shown.chmod(0o777)
    (shown / "tool").write_text("visible")
    private.write_text("made-up-secret")
    task = make_task(tmp_path)
    (Path(task.repo) / "link").symlink_to(private)
    commands = [
        f"cat '{shown}/tool'",
        f"touch '{shown}/new'",
        f"cat {private} link {__file__}",
        f"ls '{task.repo}'",
    ]
    (read, written, hidden, original), _ = play(make_environment(read_only=[shown]), task, *commands)
    assert "visible" in read
    assert "Read-only file system" in written
    assert hidden.count("No such file") == 3
    assert "No such file" in original


def test_only_capped_folders_are_writable(run):
    mounts = run("awk '$4 ~ /^rw/ && $3 !~ /^(proc|dev)/ && $2 !~ /^.dev.[^s]/ {print $2}' /proc/mounts")
    assert sorted(mounts.output.split()) == ["/dev/shm", "/episode/repo", "/episode/venv", "/tmp"]


@pytest.mark.parametrize("folder", [".", "/tmp", "/dev/shm", "/episode/venv"])
def test_disk_is_capped_across_files(run, folder):
    result = run(
        f"cd {folder}; for i in 1 2 3 4; do head -c 1M /dev/zero > big$i; done; cat big* | wc -c; rm big*"
    )
    assert "No space left" in result.output
    assert int(result.output.split()[-1]) <= 2 * 2**20


def test_memory_is_capped_for_one_process_and_for_all_together(run):
    assert "MemoryError" in run("python -c 'bytearray(150 * 2**20)'").output
    hold = "python -c 'import time; held = b\"x\" * 60 * 2**20; time.sleep(30)'"
    assert run(f"{hold} & {hold} & wait").ending == "memory"


def test_processes_are_capped_by_the_kernel(run):
    fork = "import os, time\nfor n in range(40):\n  os.fork() or (time.sleep(30), os._exit(0))\n  print(n)"
    result = run(f"python -c '{fork}'")
    assert not result.succeeded
    assert 5 < sum(word.isdigit() for word in result.output.splitlines()) <= 12
    assert run("for i in $(seq 20); do sleep 30 & done; wait").ending == "processes"


def test_a_command_is_stopped_at_its_time_limit_and_the_next_runs(run):
    result = run("trap '' TERM; echo begun; sleep 600", timeout_s=1)
    assert (result.ending, result.output) == ("timeout", "begun\n")
    assert run("echo next").output == "next\n"


def test_long_output_is_cut_in_the_middle_and_endless_output_is_stopped(run):
    output = run("seq 100000").output
    assert output.startswith("1\n2\n")
    assert output.endswith("99999\n100000\n")
    assert "[... 587,895 bytes cut ...]" in output
    assert run("yes").ending == "output"


def test_background_processes_die_with_the_command(run):
    marker = uuid.uuid4().hex
    assert run(
        f"setsid bash -c 'exec -a {marker} sleep 600' & until pgrep -f ^{marker}; do :; done"
    ).succeeded
    assert not running(marker)


def test_careless_commands_leave_the_sandbox_working(run):
    for command in (
        "kill -INT 1; kill -KILL 1",
        "kill 0",
        "exec >&- 2>&-",
        "cat",
        "chmod 0 .",
        "exit 3",
        "a\0b",
    ):
        run(command)
        assert run("ls . && echo alive").output.endswith("alive\n")
    assert run(r"printf 'a\377\0b'").output == "a\ufffd\ufffdb"
    assert "at most 130,000 bytes" in run("#" * 200_000).output


def test_python_is_the_chosen_interpreter(tmp_path):
    venv = tmp_path / "my venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "only_here.py").write_text("print('found')")
    task = make_task(tmp_path, {"src/package.py": "print(__file__)"})
    (next(venv.glob("lib/*/site-packages")) / "editable.pth").write_text(f"{task.repo}/src\n")
    commands = ["python -m only_here && python3 -m only_here", "python -m package", "python -m pytest"]
    (own, editable, other), _ = play(make_environment(python=venv / "bin/python"), task, *commands)
    assert own == "Exit code 0.\nfound\nfound"
    assert editable.endswith("/episode/repo/src/package.py")
    assert "No module named pytest" in other


def test_a_sandbox_dies_with_a_killed_job():
    marker = uuid.uuid4().hex
    job = f"""
from rollmill.core.config.environments import Sandbox
from rollmill.environments.bash.sandbox import Workspace
workspace = Workspace(Sandbox())
workspace.start({{}})
workspace.run("exec -a {marker} sleep 600", 600)"""
    with subprocess.Popen([sys.executable, "-c", job]) as process:
        while not (sleepers := running(marker)):
            assert process.poll() is None
            psutil.wait_procs([psutil.Process(process.pid)], timeout=0.2)
        process.kill()
    assert not psutil.wait_procs(sleepers, timeout=60)[1]


def test_slow_commands_hold_up_no_other_episode_and_can_be_cancelled(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})  # four slots on any machine
    environment, task, marker = make_environment(command_timeout_s=600), make_task(tmp_path), uuid.uuid4().hex

    async def episode(command):
        async with environment.session(task) as session:
            return await session.step(fenced(command))

    async def race():
        slow = [asyncio.create_task(episode(f"exec -a {marker} sleep 600")) for _ in range(6)]
        while len(running(marker)) < len(slow):
            await asyncio.sleep(0.2)
        assert (await episode("echo quick")).observation == "Exit code 0.\nquick"
        assert not any(each.done() for each in slow)
        for each in slow:
            each.cancel()
        await asyncio.wait(slow)

    asyncio.run(race())
    assert not running(marker)


def test_a_missing_bubblewrap_says_how_to_get_it_and_the_host_needs_asking_for(tmp_path, monkeypatch):
    (tmp_path / "git").symlink_to(subprocess.check_output(["which", "git"], text=True).strip())
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InfrastructureError, match=r"apt install bubblewrap.*kind: host"):
        check_sandbox(Sandbox())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "No permissions"),
        ("echo bubblewrap 0.4.1", "0.8"),
    ],
)
def test_a_sandbox_that_cannot_start_is_an_error_and_never_a_zero(tmp_path, monkeypatch, script, message):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bwrap").chmod(0o755)
    task, cache = make_task(tmp_path), tmp_path / "cache"
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(InfrastructureError, match=message):
        make_environment(cache=cache).grade([(task, "")])
    with pytest.raises(InfrastructureError, match=message):
        play(make_environment(), task, "ls")
    assert not list(cache.rglob("*.parquet"))


def test_bad_settings_name_their_key(tmp_path):
    with pytest.raises(ConfigError, match=r"sandbox\.python"):
        check_sandbox(Sandbox(python=tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"sandbox\.read_only"):
        check_sandbox(Sandbox(read_only=[tmp_path / "absent"]))


def test_the_host_runs_an_episode_on_a_copy(tmp_path):
    environment, task = make_environment(kind="host", command_timeout_s=1), make_task(tmp_path)
    (slow, folder), _ = play(environment, task, "sleep 600", "pwd")
    assert slow.startswith("Stopped after the time limit of 1 s")
    assert not Path(folder.split("\n")[1]).exists()
    assert score(make_environment(kind="host"), task, FIX).reward == 1
    assert "a - b" in (Path(task.repo) / "calc.py").read_text()
