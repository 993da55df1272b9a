"""All that exists only to open what earlier releases stored. Nothing that this release writes needs it."""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config import Config
from rollmill.core.config.environments import stored_grading
from rollmill.core.config.models import Model
from rollmill.core.generation import NO_REPLY, Completion, Episode, ModelFiles
from rollmill.core.ids import digest, number
from rollmill.core.task import Task
from rollmill.store.atomic import write_json
from rollmill.store.layout import results_near

# Cached samples

SPARE_TOKENS, TURN_MARK_TOKENS = 2, 32  # that some servers leave unused; that a template puts around a turn


def former_reply_keys(key: str, model: Model) -> tuple[str, ...]:
    """Up to 0.4, a local model's truncated reply was filed under the context length."""
    return (digest(key, model.context_length),) if model.loads_weights else ()


def former_context_lengths(model: Model) -> list[int]:
    """Up to 0.4, the key of a local model's episode held the context length."""
    return [model.context_length] if model.loads_weights and model.context_length else []


def former_session_world(task: Task, place: str, code_digest: str, options: object) -> str:
    """Up to 0.4, the key of an episode in a user's session held all of the class's code and options."""
    return digest(place, code_digest, options, task.inputs_json, task.target_json)


def context_length_of(row: Completion | Episode, model: Model) -> int | None:
    """The context that may have cut short a row which stores none. None if the row can stay for good.

    0.3 and 0.4 noted it in `room`, where the server declared it. Otherwise it is what the row itself took up,
    estimated generously, so that the row stays while the context does.
    """
    if row.room and not row.room["cramped"]:
        return None
    if row.room and row.room.get("context_length"):
        return int(row.room["context_length"])
    if model.loads_weights or (model.is_chat and not row.room):
        return None
    if isinstance(row, Completion):
        written = len(row.text) // 3 if row.token_ids is None else len(row.token_ids) + SPARE_TOKENS
        return 0 if row.finish_reason == "context" else (row.prompt_tokens or 0) + written
    if not row.segments:
        return 0
    unanswered = "" if row.turns[-1].role == "assistant" else row.turns[-1].content
    return len(row.segments[-1].token_ids) + len(unanswered) // 2 + TURN_MARK_TOKENS


def is_no_sample(row: Completion | Episode, said_in: Callable[[str], str]) -> bool:
    """0.2 kept a server's reply of no tokens, and ran commands that a model only mused about.

    `said_in` gives a reply without its reasoning.
    """
    if isinstance(row, Completion):
        return not row.text and row.token_ids == [] and row.finish_reason not in NO_REPLY
    return any(not said_in(turn.content).strip() for turn in row.turns if turn.action)


def ends_a_turn_twice(episode: Episode, decode: Callable[[list[int]], str]) -> bool:
    """Up to 0.4, Llama 3.1's template added its own end token to the one that a call was sampled with."""
    return any(
        decode(segment.token_ids[at : at + 2]) == "<|eom_id|><|eot_id|>"
        for segment in episode.segments
        for at, masks in enumerate(pairwise(segment.loss_mask))
        if masks == (1, 0)
    )


# Cache namespaces


def note_served_models(config: Config) -> None:
    """Notes in the cache whose samples 0.4 filed under a name, before a new run erases the evidence."""
    cache = config.cache_folder
    for name in {_name_and_revision(m) for m in config.models.values() if m.engine == "server" and m.model}:
        if (note := _served_note(cache, name)).exists() or not any(cache.glob(f"*/{name}")):
            continue
        folders = set()
        for results in results_near(cache, config.output):
            for path in results.glob("models/fetched/*.json"):
                with suppress(OSError, msgspec.DecodeError):
                    files = msgspec.json.decode(path.read_bytes(), type=ModelFiles)
                    folders |= {files.folder or ""} if files.fingerprint == name else set()
        if folders:
            write_json(note, sorted(folders))


def former_fingerprint(model: Model, folder: Path | None, cache: Path) -> str | None:
    """A server's in 0.4, if all who are known to have used it named this `model`, now in `folder`."""
    note = _served_note(cache, name := _name_and_revision(model))
    if not (model.model and note.exists()):
        return None
    places = msgspec.json.decode(note.read_bytes(), type=list[str])
    return name if all(_was_fetched_to(model.model, folder, Path(place)) for place in places) else None


def _name_and_revision(model: Model) -> str:
    """Up to 0.4, the fingerprint even of a server that also names its `model`."""
    return digest("server", model.served_name or model.model, model.revision)


def _served_note(cache: Path, fingerprint: str) -> Path:
    return cache / "served" / f"{fingerprint}.json"


def _was_fetched_to(name: str, now: Path | None, then: Path) -> bool:
    if now is None:
        return f"models--{name.replace('/', '--')}" in then.parts
    if then.is_relative_to(Path.cwd()):
        return then.resolve() == now.resolve()
    return then == now or str(then).endswith(f"/{Path(name)}")  # the project has moved


# Configs


def upgraded_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.4, probes and sequential tests were off where a run does not name them."""
    settings["grading"].setdefault("probes", 0)
    for pair_set in settings["pairs"]:
        if pair_set["signal"] == "value" and pair_set.get("confidence") is None:
            pair_set["confidence"] = 0
    return settings


# Tasks

_INPUTS = ("schema", "question", "issue", "evidence", "db_id", "ready_prompt")
_TARGET = (
    "gold_sql",
    "other_golds",
    "test_command",
    "protected",
    "test_patch",
    "fail_to_pass",
    "pass_to_pass",
)
_METADATA = {"sql": ("db_path", "gold_columns_kept"), "bash": ("repo", "base_commit")}


def former_shard(task_id: str, shards: int) -> int:
    """Up to 0.4 a task had no `shard_place`, and tables kept the order of its file."""
    return number("shard", task_id) % shards


def upgraded_task(row: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.4, SQL and bash had a column for each field, in tables and in verl's ground truth alike."""
    if "metadata_json" in row:
        return row
    row = {name: value for name, value in row.items() if value is not None}
    if isinstance(row.get("grading"), dict):
        row["grading"] = msgspec.json.encode(row["grading"]).decode()
    if "inputs_json" in row:
        return row
    name, db_id, gold = row.get("environment", "sql"), row.get("db_id"), row.get("gold_sql")
    texts = row | {"issue": row.get("question", ""), "ready_prompt": row.get("ready_prompt", "").rstrip()}
    parts = {
        "inputs_json": {each: texts.get(each, "") for each in _INPUTS},
        "target_json": {each: row[each] for each in _TARGET if row.get(each)},
        "metadata_json": {each: row.get(each) for each in _METADATA["bash" if "repo" in row else "sql"]},
    }
    return row | {
        **{column: msgspec.json.encode(part).decode() for column, part in parts.items()},
        "environment": name,
        "cluster": gold and digest(name, [db_id, re.sub(r"[\s;]+", "", gold).lower()])[:16],
        "shown": {
            "answer_name": "patch" if "repo" in row else "SQL",
            "subject": db_id,
            "hint": row.get("evidence", ""),
            "golds": [gold, *row.get("other_golds", ())] if gold else [],
            "gold_result": row.get("gold_result"),
            "rule": stored_grading(row.get("grading")).rule_label if name == "sql" else "",
        },
    }
