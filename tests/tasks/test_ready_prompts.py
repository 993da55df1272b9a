import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollmill.core.errors import InputError
from support.task_files import CARS, make_database, prepare, question, write_jsonl


def ready(text, prompt, **more):
    turns = [("system", "Be brief."), ("user", prompt), ("assistant", "the gold")]
    return {"question": text, "messages": [{"role": role, "content": said} for role, said in turns], **more}


@pytest.fixture
def match(tmp_path):
    make_database(tmp_path / "pets.db")
    make_database(tmp_path / "cars.db", CARS)

    def match(questions, rows, **more):
        path, prompts = write_jsonl(tmp_path / "q.jsonl", questions), write_jsonl(tmp_path / "p.jsonl", rows)
        return prepare(
            {"split": "train", "path": path, "databases": tmp_path, "prompts": str(prompts), **more}
        )

    return match


BOTH = [question("How many?"), question("How many?", db_id="cars")]


@pytest.mark.parametrize(
    "row",
    [
        ready("how many  pets", " Ready \n"),
        {"question": "How many pets?", "prompt": " Ready"},
        {
            "question": "How many pets?",
            "messages": json.dumps([{"content": "system"}, {"content": " Ready"}]),
        },
    ],
)
def test_the_user_message_is_attached_right_stripped_beside_the_schema(match, row):
    (task,) = match([question()], [row, row])
    assert (task.ready_prompt, task.excluded, task.flags) == (" Ready", None, [])
    assert task.schema.startswith("CREATE TABLE pets")


def test_one_question_on_two_databases_is_told_apart_by_id(match):
    rows = [ready("How many?", "C", db_path="data/cars/cars.sqlite"), ready("How many?", "P", db_id="pets")]
    assert [task.ready_prompt for task in match(BOTH, rows)] == ["P", "C"]


def test_without_ids_the_schema_in_the_prompt_identifies_the_database(match):
    rows = [ready("How many?", "cars(plate, maker)"), ready("How many?", "pets(id, name)")]
    assert [task.ready_prompt for task in match(BOTH, rows)] == ["pets(id, name)", "cars(plate, maker)"]
    assert [task.ready_prompt for task in match(BOTH, rows[:1])] == [None, "cars(plate, maker)"]
    assert [task.ready_prompt for task in match(BOTH[:1], rows)] == ["pets(id, name)"]


def test_repeats_are_told_apart_by_their_evidence(match):
    questions = [question("Which?", evidence=hint) for hint in ("old ones", "young ones")]
    rows = [ready("Which?", f"Hint: {hint}") for hint in ("young ones", "old ones")]
    assert [task.ready_prompt for task in match(questions, rows)] == ["Hint: old ones", "Hint: young ones"]


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([ready("Other?", "A")], "no row with this question"),
        ([ready("How many?", "A", db_id="cars")], "only for another database"),
        ([ready("How many?", "A")], "no `db_id` to say that it is about pets"),
        ([ready("How many?", text, db_id="pets") for text in "AB"], "2 different prompts"),
    ],
)
def test_a_miss_excludes_the_task_and_says_why(match, rows, reason):
    (task,) = match(BOTH, rows, limit=1)
    assert task.excluded.startswith("no_ready_prompt: ") and reason in task.excluded
    assert (task.ready_prompt, task.trainable) == (None, False)


def test_falling_back_is_a_choice_and_is_flagged(match):
    (task,) = match([question()], [ready("Other?", "A")], missing_prompt="fall_back")
    assert (task.excluded, task.ready_prompt, task.flags) == (None, None, ["no_ready_prompt"])


def test_a_sample_counts_only_tasks_that_have_a_prompt(match):
    tasks = match([question(f"Q{n}") for n in range(20)], [ready(f"Q{n}", "A") for n in range(4)], sample=3)
    assert sum(task.excluded is None for task in tasks) == 3


def test_bad_rows_and_names_are_explained(match):
    with pytest.raises(InputError, match=r"p\.jsonl, line 1: expected `messages`"):
        match(
            [question()], [{"question": "Why?", "messages": [{"role": "assistant", "content": "gold"}] * 2}]
        )
    with pytest.raises(InputError, match="neither a file nor a hub name"):
        match([question()], [], prompts="data/typo.jsonl")


class Hub(BaseHTTPRequestHandler):
    """The routes of the hub that downloading one data set uses."""

    COMMIT = "a" * 40
    ROWS = json.dumps(ready("Why?", "From the hub")).encode()

    def do_GET(self):
        entry = {"type": "file", "path": "data/dev.jsonl", "size": len(self.ROWS), "oid": "b" * 40}
        info = {"id": "acme/prompts", "sha": self.COMMIT, "siblings": [{"rfilename": entry["path"]}]}
        listing = json.dumps([entry] if "/tree/" in self.path else info).encode()
        body = self.ROWS if "/resolve/" in self.path else listing
        self.send_response(200 if "/datasets/acme/prompts" in self.path else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_a_hub_data_set_is_downloaded_and_then_works_offline(tmp_path):
    def fetch(name, **variables):
        code = (
            "import sys; from rollmill.core.errors import exit_on_error\n"
            "from rollmill.environments.sql.ready_prompts import fetch_prompt_files\n"
            "with exit_on_error(): print(*(path.read_text() for path in fetch_prompt_files(sys.argv[1])))"
        )
        # The hub's client reads its settings when it is imported, hence a process of its own.
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment = {"PATH": os.environ["PATH"], **hub, **variables}
        return subprocess.run(
            [sys.executable, "-c", code, name], env=environment, capture_output=True, text=True
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online, unknown = fetch("acme/prompts@v1"), fetch("acme/typo")
        server.shutdown()
    offline = fetch("acme/prompts@v1", HF_HUB_OFFLINE="1")
    assert online.stdout.strip() == offline.stdout.strip() == Hub.ROWS.decode(), (
        online.stderr + offline.stderr
    )
    assert unknown.returncode == 2
    assert "acme/typo, which is no local file and could not be fetched" in unknown.stderr


def test_earlier_turns_are_kept_and_a_system_message_is_reported(match, capsys):
    row = ready("How many pets?", "Which pets?")
    row["messages"] += [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "secret"}]
    (task,) = match([question()], [row])
    assert task.ready_prompt == "User: Which pets?\n\nAssistant: the gold\n\nUser: How many?"
    assert "1 rows have a system message" in capsys.readouterr().err
