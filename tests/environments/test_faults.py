"""A user's code that fails, hangs or is interrupted, and the processes that run it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rollmill import TaskRewarder, read_tasks
from rollmill.core.errors import UserCodeError
from rollmill.environments import graders
from support.waiting import wait_until

HEAD = "import functools, os, time, rollmill\nclass Own(rollmill.Environment):\n"
RIGHT = "def score(self, task, answer):\n    return answer == '7'\n"
STALLS = """\
def score(self, task, answer):
    if answer == "stall":
        os.system("echo $PPID $$ > pid; mv pid pids; exec sleep 600")
    return 1 / int(answer)
"""


@pytest.fixture
def tasks_of(tmp_path, monkeypatch):
    (folder := tmp_path / "dépôt one").mkdir()
    monkeypatch.chdir(folder)
    # Other tests leave folders on the path that hold an own.py too.
    monkeypatch.setattr(sys, "path", [each for each in sys.path if not Path(each, "own.py").exists()])
    Path("my sums.jsonl").write_text('{"task_id": "sum one", "question": "3 + 4?", "answer": 7}\n')

    def tasks_of(body, place="own.py:Own", head=HEAD, timeout_s=600):
        Path("own.py").write_text(head + textwrap.indent(body, "    "))
        return read_tasks("my sums.jsonl", environment=place, grading={"timeout_s": timeout_s})

    yield tasks_of
    for name in ("own", "marks"):
        sys.modules.pop(name, None)


def scores(reward, *replies):
    return reward(completions=replies, task_id=["sum one"] * len(replies))


def stalled():
    """The worker and the program that it started."""
    wait_until(Path("pids").exists)
    return Path("pids").read_text().split()


def have_ended(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True)
    return all(state.startswith("Z") for state in states.stdout.split())


@pytest.mark.parametrize(
    ("method", "subject"),
    [
        ("__init__", "the keys of environments.own"),
        ("read", "my sums.jsonl, line 1"),
        ("audit", "the tasks of my sums.jsonl"),
        ("extract", "task 'sum one'"),
        ("score_batch", "1 answers, the first to task 'sum one'"),
    ],
)
@pytest.mark.parametrize("place", ["own.py:Own", "own:Own"])
def test_a_fault_in_any_method_names_its_subject_file_and_line(tasks_of, method, subject, place):
    complaint = f"Own.{method} failed on {subject}, at .*dépôt one/own.py, line 4: KeyError"
    with pytest.raises(UserCodeError, match=complaint):
        scores(TaskRewarder(tasks_of(f"def {method}(self, *given):\n    {{}}[0]\n{RIGHT}", place)), "7")


@pytest.mark.parametrize(
    ("method", "subject", "limit"),
    [
        ("extract", "task 'sum one'", 0.5),
        ("score_batch", "2 answers.*", 1),
    ],
)
def test_a_hang_is_named_though_a_child_outlives_the_worker(tasks_of, method, subject, limit):
    body = f"def {method}(self, *given):\n    os.fork(), time.sleep(600)\n{RIGHT}"
    reward = TaskRewarder(tasks_of(body, timeout_s=0.5), jobs=1)
    complaint = f"Own.{method} failed on {subject}, at .*dépôt one/own.py, line 4: .* after {limit} s"
    with pytest.raises(UserCodeError, match=complaint):
        scores(reward, "7", "8")


@pytest.mark.parametrize("place", ["own.py:Own", "own:Own"])
@pytest.mark.parametrize("line", ["import no_such_module", "def broken("])
def test_a_file_that_cannot_be_loaded_names_the_line(tasks_of, place, line):
    with pytest.raises(UserCodeError, match=r"cannot be loaded, at .*own.py, line 2"):
        tasks_of(RIGHT, place, f"\n{line}\n{HEAD}")


def test_a_decorated_score_is_blamed_and_not_its_decorator(tasks_of):
    decorator = "@__import__('contextlib').contextmanager(lambda: (yield))()"
    with pytest.raises(UserCodeError, match=r"own.py, line 3: .*finite number"):
        scores(TaskRewarder(tasks_of(f"{decorator}\ndef score(self, task, answer):\n    pass")), "7")


@pytest.mark.parametrize("place", ["own.py:Own", "own:Own"])
def test_an_edit_to_a_constant_that_a_method_imports_changes_the_definition(tasks_of, place):
    body = "def score(self, task, answer):\n    from marks import FULL\n    return FULL"
    Path("marks.py").write_text("FULL = 1")
    before = tasks_of(body, place)
    assert scores(TaskRewarder(before), "7") == [1]
    assert tasks_of(body, place) == before
    Path("marks.py").write_text("FULL = 2.5")
    assert scores(TaskRewarder(tasks_of(body, place)), "7") == [2.5]


def test_the_file_may_hold_dataclasses_and_pickle_them(tasks_of):
    head = "from __future__ import annotations\nimport dataclasses, pickle\n"
    head += f"@dataclasses.dataclass\nclass Guess:\n    text: str\n{HEAD}"
    body = "def extract(self, reply):\n    return pickle.loads(pickle.dumps(Guess(reply)))\n"
    body += "def score(self, task, answer):\n    return answer == Guess(task.question)"
    assert scores(TaskRewarder(tasks_of(body, head=head)), "3 + 4?", "7") == [1, 0]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_reward_works_after_a_fault_from_threads_and_after_a_fork(tasks_of):
    reward = TaskRewarder(tasks_of(STALLS), jobs=2)
    with pytest.raises(UserCodeError, match="ZeroDivisionError"):
        scores(reward, "0", "stall")
    with ThreadPoolExecutor(8) as threads:
        numbers = range(1, 41)
        assert list(threads.map(lambda n: scores(reward, str(n), "1"), numbers)) == [
            [1 / n, 1] for n in numbers
        ]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(scores, (reward, "4")) == [0.25]
    assert scores(reward, "2") == [0.5]


def test_a_worker_that_crashes_is_named_and_one_killed_while_idle_is_replaced(tasks_of):
    body = "def score(self, task, answer):\n    return os._exit(3) if answer == 'crash' else os.getpid()"
    reward = TaskRewarder(tasks_of(body), jobs=1)
    with pytest.raises(UserCodeError, match=r"Own\.score failed on task 'sum one': .* ended with status 3"):
        scores(reward, "7", "crash")
    (worker,) = map(int, scores(reward, "7"))
    os.kill(worker, signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    assert scores(reward, "7") != [worker]


def test_slow_answers_that_lie_together_are_shared_among_the_workers(tasks_of):
    body = "def score(self, task, answer):\n    return time.sleep(0.15 * ('slow' in answer)) or os.getpid()"
    reward = TaskRewarder(tasks_of(body), jobs=2)
    scores(reward, "start", "both")
    pids = scores(reward, *(f"{speed} {n}" for speed in ("slow", "quick") for n in range(8)))
    assert len(set(pids[:8])) == 2


def test_slow_answers_are_not_all_sent_again_after_each_one(tasks_of, monkeypatch):
    sent, packed = [], graders._packed
    monkeypatch.setattr(graders, "_packed", lambda requests: sent.extend(requests) or packed(requests))
    reward = TaskRewarder(
        tasks_of("def score(self, task, answer):\n    return time.sleep(0.11) or 1"), jobs=1
    )
    assert scores(reward, *map(str, range(12))) == [1] * 12
    assert len(sent) <= 3 * 12


def test_replies_of_any_size_or_spelling_reach_the_scorer(tasks_of):
    reward = TaskRewarder(tasks_of("def score(self, task, answer):\n    return len(answer)"), jobs=2)
    assert scores(reward, "x" * 3_000_000, "half \ud83d", "y" * 2_000_000) == [3_000_000, 6, 2_000_000]


TRAINER = """
import rollmill
reward = rollmill.TaskRewarder(rollmill.read_tasks("my sums.jsonl", environment="own.py:Own"), jobs=2)
reward(completions=["1", "2"], task_id=["sum one"] * 2)
try:
    reward(completions=["stall"], task_id=["sum one"])
except KeyboardInterrupt:
    print(reward(completions=["2", "4"], task_id=["sum one"] * 2))
"""


@pytest.mark.parametrize(("ending", "printed"), [(signal.SIGINT, b"[0.5, 0.25]\n"), (signal.SIGKILL, b"")])
def test_a_reward_outlives_ctrl_c_and_no_process_outlives_the_trainer(tasks_of, ending, printed):
    tasks_of(STALLS)
    program = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){TRAINER}"
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, process_group=0
    ) as trainer:
        pids = stalled()
        os.killpg(trainer.pid, ending)
        assert trainer.communicate(timeout=20)[0] == printed
    wait_until(lambda: have_ended(pids))
