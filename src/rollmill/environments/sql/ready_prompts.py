"""Ready-made user prompts: finding their files, and matching them to tasks by database and question."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError, InputError
from rollmill.core.progress import say
from rollmill.environments.sql.rows import DATABASE_COLUMNS
from rollmill.environments.sql.schema.structure import names_in
from rollmill.environments.sql.schema.words import words
from rollmill.environments.sql.task import SqlTask
from rollmill.prompts.messages import transcript
from rollmill.tasks.files import Record, read_records
from rollmill.tasks.rows import Row
from rollmill.tasks.selection import question_key

MISS = "no_ready_prompt"


@dataclass(frozen=True, slots=True)
class _Prompt:
    db_id: str | None
    text: str


class ReadyPrompts:
    """The prompts of one source. `questions` tells which question texts several databases share."""

    def __init__(self, source: DataSource, prompts: str, questions: Sequence[SqlTask]) -> None:
        self._name, self._fall_back = prompts, source.missing_prompt == "fall_back"
        self._names_in = functools.cache(names_in)
        self._prompts: dict[str, list[_Prompt]] = defaultdict(list)
        with_system = 0
        for path in fetch_prompt_files(prompts):
            for record in read_records(path, expect=["question"]):
                row, (text, has_system) = Row(record), _user_prompt(record)
                self._prompts[question_key(row.required("question"))].append(_Prompt(_database_of(row), text))
                with_system += has_system
        if with_system:
            say(f"{prompts}: {with_system:,} rows have a system message. Only a stage's `system` is sent.")
        self._asked_of: dict[str, set[str]] = defaultdict(set)
        for task in questions:
            if task.db_path:
                self._asked_of[question_key(task.question)].add(task.db_path)

    def attach(self, task: SqlTask) -> SqlTask:
        """A miss excludes the task, or flags it if the source allows the built prompt instead."""
        if task.excluded is not None or task.db_path is None:
            return task
        rows = self._prompts.get(question_key(task.question), [])
        texts = self._candidates(task, task.db_path, rows)
        if len(texts) == 1:
            return replace(task, ready_prompt=texts[0])
        if self._fall_back:
            return replace(task, flags=[*task.flags, MISS])
        if texts:
            problem = f"{len(texts)} different prompts for this question"
        elif any(row.db_id is None for row in rows):
            problem = f"this question, but no `db_id` to say that it is about {task.db_id}"
        else:
            problem = "this question only for another database" if rows else "no row with this question"
        return replace(task, excluded=f"{MISS}: {self._name} has {problem}")

    def _candidates(self, task: SqlTask, database: str, rows: list[_Prompt]) -> list[str]:
        texts = list(dict.fromkeys(row.text for row in rows if row.db_id == (task.db_id or "").casefold()))
        if not texts:
            texts = list(dict.fromkeys(row.text for row in rows if row.db_id is None))
            rivals = self._asked_of[question_key(task.question)] - {database}
            if rivals or len(texts) > 1:
                fitting = [text for text in texts if self._describes(text, database, rivals)]
                texts = fitting if fitting or rivals else texts
        # Repeats of one question can differ in their evidence, or in nothing but case and spacing.
        for part in (task.evidence.strip(), task.question.strip()):
            texts = [text for text in texts if part in text] or texts
        return texts

    def _describes(self, prompt: str, database: str, rivals: set[str]) -> bool:
        """Whether the prompt shows most of this database's names, and fits no rival as well."""
        spoken = f" {' '.join(words(prompt))} "

        def fit(path: str) -> tuple[bool, int]:
            names = self._names_in(path)
            shown = sum(f" {' '.join(words(name))} " in spoken for name in names)
            return 2 * shown > len(names), 2 * shown - len(names)

        own = fit(database)
        return own[0] and all(own > fit(rival) for rival in rivals)


def _database_of(row: Row) -> str | None:
    if db_id := row.name(*DATABASE_COLUMNS):
        return db_id.casefold()
    return PureWindowsPath(path).stem.casefold() if (path := row.name("db_path")) else None


def _user_prompt(record: Record) -> tuple[str, bool]:
    """Its text, and whether a system message was left out. The reply to it, often the gold, is never read."""
    content, has_system = record.get("messages", "prompt"), False
    if isinstance(content, str) and re.match(r"\s*\[\s*\{", content):
        try:
            content = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise record.error(f"`messages` is not valid JSON: {error}.") from None
    if isinstance(content, list):
        turns = [message if isinstance(message, dict) else {"content": message} for message in content]
        said = [turn for turn in turns if turn.get("role") not in ("system", "developer")]
        try:
            content, has_system = _through_last_question(said, turns), len(said) < len(turns)
        except InputError as error:
            raise record.error(f"in `messages`, without any system message, {error}") from None
    if not isinstance(content, str) or not content.strip():
        raise record.error("expected `messages` with a user message, or the text of a `prompt`.")
    return Row(replace(record, fields={"prompt": content})).required("prompt").rstrip(), has_system


def _through_last_question(said: list[dict[str, Any]], turns: list[dict[str, Any]]) -> Any:
    """Templates set a ready prompt inside their own text, so several turns become a transcript."""
    last = max((at for at, turn in enumerate(said) if turn.get("role") == "user"), default=None)
    if last is None:  # turns without roles: the system's, and then the user's
        return next((turn.get("content") for turn in turns[1:2] if turn.get("role") is None), None)
    return transcript(said[: last + 1]) if last else said[0].get("content")


# The files behind a `prompts` setting: a file, a folder, or a data set on the Hugging Face hub.

# A data set often holds the same rows in several formats. The first of these that it has is read.
_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?")


def local_prompt_files(prompts: str) -> list[Path]:
    """None for a hub data set."""
    path = Path(prompts)
    if path.exists():
        return _data_files(path) if path.is_dir() else [path]
    if path.suffix in _SUFFIXES or not _HUB_NAME.fullmatch(prompts):
        raise ConfigError(
            f"data: `prompts` is {prompts}, which is neither a file nor a hub name (owner/name)."
        )
    return []


def fetch_prompt_files(prompts: str) -> list[Path]:
    """Downloads a hub data set, or finds it in the hub's cache when there is no network."""
    files = local_prompt_files(prompts)
    if not Path(prompts).exists() and (named := _HUB_NAME.fullmatch(prompts)):
        files = _data_files(_download(named["name"], named["revision"]))
    if not files:
        raise ConfigError(
            f"data: `prompts` is {prompts}, which holds no file ending in {', '.join(_SUFFIXES)}."
        )
    return files


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [f"*{suffix}" for suffix in _SUFFIXES]
    try:
        return Path(snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it is built on
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"data: `prompts` is {name}, which is no local file and could not be fetched from the hub: "
            f"{cause}\nCheck the name and HF_TOKEN, or download the data set and give its folder."
        ) from None


def _data_files(folder: Path) -> list[Path]:
    for suffix in _SUFFIXES:
        files = [
            path
            for path in sorted(folder.rglob(f"*{suffix}"))
            if path.name not in _METADATA and not str(path.relative_to(folder)).startswith(".")
        ]
        if files:
            return files
    return []
