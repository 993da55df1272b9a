"""What a user sees while a run lasts: its output, `status`, and the tables so far."""

import os
import pty
import re
import signal
import subprocess
import sys
import threading

import pytest

from rollmill.report import Results
from support.cast import by_seed, pipeline
from support.project import Project
from support.scripted_server import ScriptedServer
from support.waiting import cached_rows, wait_until


def command(project, *arguments):
    return [sys.executable, "-m", "rollmill", "run", *arguments, "--configfile", project.write_config().name]


def test_a_run_can_be_read_midway_and_resumes_after_a_kill_with_few_lines(tmp_path):
    """The planner's five requests and two of the validator's are answered, and then the server stalls."""
    with ScriptedServer(by_seed, faults=[None] * 7 + ["stall"]) as server:
        project = Project(tmp_path, train=5, fuse=False, **pipeline(server))
        project.settings["models"]["validator"]["concurrency"] = 1
        assert "No run has started" in project.rollmill("status").stdout
        with (tmp_path / "output").open("w") as output:
            run = subprocess.Popen(command(project), cwd=tmp_path, stderr=output, start_new_session=True)
        try:
            wait_until(lambda: cached_rows(project) == 14 and len(server.requests) == 8)
            status = wait_until(
                lambda: re.search(r"(?s).*sampling +4 rows.*", project.rollmill("status").stdout)
            )[0]
            assert status.startswith("Running on")
            assert re.search(r"planner on round0/train +done +10 rows.* 50.0% right", status)
            assert re.search(r"fixer on round0/train +waiting", status)

            results = Results(project.results)
            assert results.sql("SELECT stage, count(*) FROM grades GROUP BY ALL").rows() == [("planner", 10)]
            first = project.table("tasks")["task_id"][0]
            assert first in repr(results.show())
            shown = repr(results.show(first[:8]))
            assert "<|im_start|>user" in shown and "correct, reward 1" in shown
            assert shown.count("Remark") >= 4  # these are in no table yet
            assert "fixer has yet to draw 8 samples" in shown

            second = project.execute(command(project), check=False)
            assert second.returncode and "locked" in second.stdout
        finally:
            os.killpg(run.pid, signal.SIGKILL)
            run.wait()
        assert project.rollmill("status", "--configfile", "experiment.yaml").stdout.startswith("Killed")
        server.faults = ()
        output = project.execute(command(project)).stdout
    assert "was killed, so its lock is cleared" in output
    assert re.search(r"validator on round0/train +done +20 rows, 4 reused", output)
    assert len(output.splitlines()) <= 50 and "rule " not in output and "report.html" in output
    assert "rule report" in max(tmp_path.glob(".snakemake/log/*")).read_text()
    assert project.rollmill("status", "-r", "results").stdout.startswith("Finished")


@pytest.fixture
def single(tmp_path, server):
    project = Project(tmp_path, **pipeline(server) | {"pairs": []})
    del project.settings["stages"][1:]
    return project


GRADES = "results/round0/train/stages/planner/grades/0.parquet"


def test_a_terminal_gets_lines_that_are_redrawn(single):
    ours, theirs = pty.openpty()
    drawn = []

    def read():
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                drawn.append(terminal.read(4096))

    (reader := threading.Thread(target=read)).start()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    done = subprocess.run(command(single, GRADES), cwd=single.folder, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    reader.join()
    screen = b"".join(drawn).decode()
    assert done.returncode == 0, screen
    assert "Running on" in screen and "\x1b[2K" in screen
    assert re.search(r"planner on round0/train +done +4 rows.* 50.0% right", screen)


def test_a_faulty_input_is_named_once_and_not_retried(single):
    (single.folder / "train.jsonl").write_text('{"question": "Which?"}\n')
    failed = single.execute(command(single, "prepare", "--retries", "2"), check=False)
    assert failed.returncode == 1
    cause, next_step = failed.stdout.strip().splitlines()
    assert cause.startswith("rollmill: prepare failed: train.jsonl") and "resumes" in next_step
    assert (single.results / "logs/prepare.log").read_text().count("--- started") == 1
    assert "prepare failed" in single.rollmill("status").stdout
    loud = single.execute(command(single, "prepare", "--show-snakemake"), check=False)
    assert "Error in rule prepare" in loud.stdout


def test_a_job_that_dies_without_a_word_shows_snakemakes_error(single):
    code = "import os\nfrom rollmill import Environment\nclass Fatal(Environment):\n"
    code += "    def read(self, *_, **__): os._exit(9)\n    def score(self, task, answer): return 0.0\n"
    (single.folder / "fatal.py").write_text(code)
    (single.folder / "ask.jinja").write_text("{{ question }}")
    single.settings["environments"] = {"fatal": {"class": "fatal.py:Fatal"}}
    single.settings["data"] = [{"split": "train", "path": "train.jsonl", "environment": "fatal"}]
    single.settings["stages"][0] |= {"environment": "fatal", "prompt": "ask.jinja"}
    failed = single.execute(command(single, "prepare", "--retries", "1"), check=False)
    assert failed.returncode == 1 and "exit status 9" in failed.stdout
    assert failed.stdout.count("Trying again") == failed.stdout.count("(2 of 2). prepare ended") == 1


def test_results_stay_readable_after_a_touch_and_after_a_failed_audit(single, capsys):
    def tasks():
        return Results(single.results).sql("FROM tasks").height

    single.execute(command(single, "report"))
    (single.folder / "train.jsonl").touch()
    single.execute(command(single, "report", "--touch"))
    assert tasks() == 2 and not capsys.readouterr().err
    assert "waiting" not in single.rollmill("status", "-r", "results").stdout

    (single.folder / "corrections.csv").write_text("task_id,drop\nmistyped,yes\n")
    single.settings["audit"] = {"corrections": "corrections.csv"}
    assert "mistyped" in single.execute(command(single, "report"), check=False).stdout
    assert tasks() == 2 and "the one before" in capsys.readouterr().err
