"""Fingerprints, and downloads from a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from rollmill.core.config import parse_config
from rollmill.core.config.models import Model
from rollmill.core.errors import InputError
from rollmill.core.ids import digest
from rollmill.dag.preflight import check_inputs
from rollmill.engines.fetching import fetch_model, local_model, watched_files, write_model_files
from rollmill.store.atomic import write_json
from rollmill.store.digests import REHASH_UP_TO_BYTES
from support import slurm
from support.cast import by_seed
from support.project import CHECKOUT, Project, served
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer

SERVER = {"engine": "server", "url": "http://localhost:1", "served_name": "a", "revision": "1"}
CHECKPOINT = {
    "config.json": b"{}",
    "tokenizer.json": b"tokens",
    "tokenizer_config.json": b"template",
    "model.safetensors": b"weights",
    "pytorch_model.bin": b"the same weights",
    "optimizer.pt": b"state",
    "onnx/model.safetensors": b"an export",
}
ADAPTER = {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": b"low rank"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return str(folder)


@pytest.fixture
def fingerprint(tmp_path):
    return lambda **settings: fetch_model(Model(**settings), tmp_path / "cache").fingerprint


def test_fingerprints_never_change(tmp_path, fingerprint):
    """Every cached sample is filed under one."""
    assert fingerprint(model=write(tmp_path / "a", CHECKPOINT)) == "374656532f3a924490c421bf049c1cbf"
    assert fingerprint(**SERVER, chat_format="qwen") == "84153c5d27650d87b5bc4b730ee28d77"


def test_a_fingerprint_follows_the_weights_and_not_the_place_or_speed(tmp_path, fingerprint):
    model = write(tmp_path / "a", CHECKPOINT)
    moved = write(tmp_path / "été 2", CHECKPOINT | {"optimizer.pt": b"other", "tokenizer_config.json": b"x"})
    original = fingerprint(model=model)
    assert fingerprint(model=moved, batch_size=2) == original
    assert fingerprint(model=model, engine="vllm", gpus=4, args="--max-num-seqs 8") == original
    others = [
        fingerprint(model=model, dtype="bfloat16"),
        fingerprint(model=model, engine="vllm", args="--kv_cache_dtype=fp8"),
        fingerprint(model=model, adapter=write(tmp_path / "lora", ADAPTER)),
        fingerprint(model=model, adapter=write(tmp_path / "lora", {"adapter_model.safetensors": b"new"})),
        fingerprint(model=write(tmp_path / "a", {"model.safetensors": b"Weights"})),
        fingerprint(model=write(tmp_path / "a", {"generation_config.json": b"another EOS"})),
    ]
    assert len({original, *others}) == 7


def test_a_server_that_names_another_model_is_asked_again_and_one_that_moved_is_not(tmp_path):
    one, other = (str(make_tokenizer(tmp_path / name)) for name in ("one", "other"))
    project = Project(tmp_path, stages=[{"name": "planner", "model": "m", "prompt": "planner"}])
    asked = []
    for model in (one, one, other, one):
        with ScriptedServer(by_seed, tokenizer=Path(model)) as server:
            project.settings["models"] = {"m": served(server, model=model)}
            project.grow()
            asked.append(server.generations)
    assert asked == [2, 0, 2, 0]


@pytest.mark.parametrize(
    ("recorded", "is_known"),
    [(["/moved/sft"], True), (["/moved/dpo"], False), (["/moved/sft", "/moved/dpo"], False), ([], False)],
)
def test_samples_filed_under_a_name_alone_serve_the_model_that_results_show_them_to_be_of(
    tmp_path, monkeypatch, recorded, is_known
):
    monkeypatch.chdir(tmp_path)
    earlier = digest("server", SERVER["served_name"], SERVER["revision"])
    Path("cache/samples", earlier).mkdir(parents=True)
    Path("t").touch()
    for number, folder in enumerate(recorded):
        write_json(Path(f"run{number}/models/fetched/m.json"), {"folder": folder, "fingerprint": earlier})

    def fingerprint(name):
        settings = {"data": [{"split": "train", "path": "t"}], "cache": "cache", "output": "run0"}
        settings["models"] = {"m": SERVER | {"model": write(tmp_path / name, CHECKPOINT) and f"./{name}"}}
        config = parse_config(settings | {"stages": [{"name": "planner", "model": "m", "prompt": "planner"}]})
        check_inputs(config)
        write_model_files(config, "m")
        return json.loads(Path("run0/models/fetched/m.json").read_text())["fingerprint"]

    assert fingerprint("orpo") != earlier
    assert (fingerprint("sft") == earlier) == is_known


def test_a_servers_fingerprint_is_its_name_and_revision(fingerprint):
    changes = [{}, {"url": "http://localhost:2"}, {"revision": "2"}, {"served_name": "b"}]
    first, moved, *others = (fingerprint(**SERVER | change, chat_format="qwen") for change in changes)
    assert first == moved
    assert len({first, *others}) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that the process reads")
def test_large_weights_are_read_once_until_they_are_replaced(tmp_path, fingerprint):
    size = REHASH_UP_TO_BYTES + 1
    model = write(tmp_path / "a", CHECKPOINT | {"model.safetensors": b"a" * size})
    original, read_before = fingerprint(model=model), psutil.Process().io_counters().read_chars
    assert fingerprint(model=model) == original
    assert psutil.Process().io_counters().read_chars - read_before < size

    stat = (weights := tmp_path / "a" / "model.safetensors").stat()
    weights.write_bytes(b"b" * size)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` does
    assert fingerprint(model=model) != original


def test_trained_weights_are_a_checkpoint_or_an_adapter(tmp_path):
    model = Model(model=write(tmp_path / "base", CHECKPOINT), adapter=write(tmp_path / "old", ADAPTER))
    whole = local_model(Path(write(tmp_path / "whole", CHECKPOINT)), model, tmp_path)
    assert (whole.folder, whole.adapter) == (str(tmp_path / "whole"), None)
    lora = local_model(Path(write(tmp_path / "new", ADAPTER)), model, tmp_path)
    assert (lora.folder, lora.adapter) == (model.model, str(tmp_path / "new"))


def test_only_local_files_that_matter_are_watched(tmp_path):
    folder = write(tmp_path, CHECKPOINT)
    tokenizer = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {file.name for file in watched_files(Model(**SERVER, model=folder))} == tokenizer
    local = Model(model=folder, chat_template="own.jinja")
    assert {file.name for file in watched_files(local)} == {*tokenizer, "model.safetensors", "own.jinja"}
    assert watched_files(Model(model="someone/model")) == []


def test_a_half_copied_checkpoint_is_refused(tmp_path, fingerprint):
    write(tmp_path, CHECKPOINT)
    (tmp_path / "model.safetensors").rename(tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(InputError, match="holds no model-00001-of-00002"):
        fingerprint(model=str(tmp_path))


class Hub(BaseHTTPRequestHandler):
    """Serves CHECKPOINT as lab/model."""

    COMMIT = "c" * 40

    def do_GET(self):
        path = urlsplit(self.path).path
        headers, status = {"X-Repo-Commit": self.COMMIT}, 200
        if "/lab/model" not in path:
            headers, status, content = {"X-Error-Code": "RepoNotFound"}, 404, b""
        elif "/resolve/" in path:
            content = CHECKPOINT[path.split("/", 5)[5]]
            headers["ETag"] = hashlib.sha256(content).hexdigest()
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": name, "size": len(c), "oid": "0"} for name, c in CHECKPOINT.items()
            ]
            content = json.dumps(files).encode()
        else:
            siblings = [{"rfilename": name} for name in CHECKPOINT]
            content = json.dumps({"id": "lab/model", "sha": self.COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET


FETCH = """
import pathlib, sys
from rollmill.core.config.models import Model
from rollmill.core.errors import exit_on_error
from rollmill.dag.preflight import check_inputs
from rollmill.engines.fetching import fetch_model

with exit_on_error():
    files = fetch_model(Model.model_validate_json(sys.argv[1]), pathlib.Path("cache"))
    print(files.fingerprint, *sorted(file.name for file in pathlib.Path(files.folder).iterdir()))
"""


@pytest.mark.slow
def test_the_template_that_prepare_reads_is_fetched_for_a_node_without_a_network(tmp_path):
    if reason := slurm.why_unavailable():
        pytest.skip(reason)
    stage = {"name": "planner", "model": "m", "prompt": "planner"}
    project = Project(tmp_path, models={"m": SERVER | {"model": "lab/model"}}, stages=[stage])
    on_slurm = ["--profile", CHECKOUT / "profiles/slurm", "--precommand", "export HF_HUB_OFFLINE=1"]
    with slurm.cluster() as env, ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env |= {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        project.execute(project.snakemake_command("prepare", *on_slurm), env=env)
        hub.shutdown()
    assert {file.name for file in tmp_path.glob("hf/hub/*/snapshots/*/*")} == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_first_run_learns_from_the_hub_that_trained_stages_need_jobs_of_their_own(tmp_path):
    stages = [{"name": name, "model": "m", "prompt": name} for name in ("planner", "validator")]
    project = Project(tmp_path, dev=1, models={"m": {"model": "lab/model"}}, stages=stages)
    project.settings |= {"rounds": 2, "train": {"planner": {"method": "sft"}}}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        jobs = project.snakemake("--dag", "dot", env=env).stdout
        hub.shutdown()
    assert "stage: validator" in jobs
    assert not list(tmp_path.glob("hf/**/*.safetensors"))


def test_a_hub_model_is_fetched_sparingly_and_then_needs_no_network(tmp_path, fingerprint):
    def fetch(settings, **variables):
        environment = {"HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = [sys.executable, "-c", FETCH, json.dumps(settings)]
        done = subprocess.run(
            command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True
        )
        return done.stderr if done.returncode else done.stdout.split()

    tokenizer, model = ["config.json", "tokenizer.json", "tokenizer_config.json"], {"model": "lab/model"}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        assert fetch(SERVER | model)[1:] == tokenizer
        assert "cannot be downloaded" in fetch(model, HF_HUB_OFFLINE="1")
        assert "neither a folder" in fetch({"model": "lab/typo"})
        fetched = fetch(model)
        hub.shutdown()
    assert fetched[1:] == sorted([*tokenizer, "model.safetensors"])
    assert fetched[0] == fingerprint(model=write(tmp_path / "copy", CHECKPOINT))
    assert fetch(model) == fetch(model, HF_HUB_OFFLINE="1") == fetched
