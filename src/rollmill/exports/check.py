"""What a trainer would silently do to an exported file, worked out without importing the trainer."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.errors import InputError
from rollmill.core.generation import Message
from rollmill.exports.tokens import EPISODE_COLUMNS, SIDES, longest_sequence, packed_pair
from rollmill.prompts.parity.causes import (
    TokenDifference,
    Tokens,
    between_turns,
    leading_count,
    shared_prefix_length,
)
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import EARLIER_THOUGHT, TEMPLATE_KWARGS
from rollmill.store.atomic import read_jsonl
from rollmill.store.tables import open_table
from rollmill.tasks.files import parquet_rows


@dataclass(frozen=True)
class Trainer:
    name: str
    replies: tuple[str, ...]  # the columns that it reads besides `prompt`
    setting: str | None  # what limits a row's length
    default_length: int | None
    kwargs_setting: str | None = None  # where it takes the template's arguments, if not from each row


TRAINERS = {
    trainer.name: trainer
    for trainer in (
        Trainer("sft", ("completion",), "SFTConfig(max_length={})", 1024),
        Trainer("dpo", ("chosen", "rejected"), "DPOConfig(max_length={})", 1024),
        Trainer("orpo", ("chosen", "rejected"), "ORPOConfig(max_length={})", 1024),
        Trainer("kto", ("completion",), "KTOConfig(max_length={})", 1024),
        Trainer("grpo", (), None, None, "GRPOConfig(chat_template_kwargs=...)"),
        Trainer("verl", (), "data.max_prompt_length={}", 512, "data.apply_chat_template_kwargs"),
    )
}


@dataclass(frozen=True)
class Sequences:
    prompt: list[int]
    wholes: list[list[int]]  # the prompt with each reply

    @property
    def length(self) -> int:
        return max(map(len, [self.prompt, *self.wholes]))


def sequences_of(row: dict[str, Any], trainer: Trainer, renderer: Renderer) -> Sequences:
    """As TRL 1.20 and verl 0.9 build them. `renderer` holds the template that the trainer will apply."""
    files, prompt, replies = renderer.files, row["prompt"], [row[key] for key in trainer.replies]
    if isinstance(prompt, list):
        renderer = renderer if trainer.kwargs_setting else renderer.given(row.get(TEMPLATE_KWARGS))
        tools = row.get("tools")
        prompt = [{key: value for key, value in each.items() if key != EARLIER_THOUGHT} for each in prompt]
        wholes = [renderer.render(prompt + reply, tools, add_generation_prompt=False) for reply in replies]
        encoded = renderer.encode_batch([renderer.render(prompt, tools), *wholes])
    elif trainer.name == "verl":
        raise InputError("verl reads messages, not rendered strings. Check train.parquet.")
    elif trainer.name == "orpo":
        encoded = renderer.encode_batch([prompt, *(prompt + reply for reply in replies)])
    else:
        eos = files.special_tokens(["eos_token"]).get("eos_token", "")
        texts = [prompt, *(prompt + reply.removesuffix(eos) + eos for reply in replies)]
        encoded = [encoding.ids for encoding in files.tokenizer.encode_batch_fast(texts)]
    if trainer.name == "orpo":  # it adds BOS and EOS itself, wherever the very first or last token is another
        bos_id, eos_id = files.special_id("bos_token"), files.special_id("eos_token")
        opening = [] if bos_id is None or encoded[0][:1] == [bos_id] else [bos_id]
        closed = [ids if eos_id is None or ids[-1:] == [eos_id] else [*ids, eos_id] for ids in encoded[1:]]
        encoded = [opening + ids for ids in (encoded[0], *closed)]
    return Sequences(encoded[0], encoded[1:])


@dataclass
class Findings:
    """Counts of rows, except where a comment says otherwise."""

    trainer: str
    max_length: int | None
    rows: int = 0
    longest: int = 0  # tokens
    dropped: int = 0  # the prompt leaves no room for a reply
    cut: int = 0  # the end of a reply is lost
    leading_bos: Counter[int] = field(default_factory=Counter)  # rows by how many BOS they start with
    reply_eos: Counter[int] = field(default_factory=Counter)  # replies by how many EOS they hold
    episodes: int = 0  # pairs of them, which take a trainer with a mask
    scored_observations: int = 0
    unread_kwargs: int = 0  # the trainer would not give the template the row's arguments
    not_prefix: int = 0
    first_not_prefix: list[str] = field(default_factory=list)  # the difference, described
    setting: str | None = None  # that keeps every row whole
    problems: list[str] = field(default_factory=list)

    def describe(self) -> list[str]:
        def spread(counts: Counter[int], unit: str) -> str:
            return ", ".join(f"{count} in {total:,} {unit}" for count, total in sorted(counts.items()))

        limit = f"a maximum length of {self.max_length:,}" if self.max_length else "no maximum length"
        lines = [
            f"{self.rows:,} rows for {self.trainer} with {limit}; the longest has {self.longest:,} tokens."
        ]
        if self.rows:
            lines.append(f"Dropped: {self.dropped:,}. Cut: {self.cut:,}.")
            lines.append(f"BOS at the start: {spread(self.leading_bos, 'rows')}.")
        if self.episodes:
            lines.append(
                f"{self.episodes:,} are pairs of episodes, counted as rollmill's trainers mask them."
            )
        if self.reply_eos:
            lines.append(f"EOS in the reply: {spread(self.reply_eos, 'replies')}.")
            lines.append(
                f"The prompt's tokens are a prefix of the whole in {self.rows - self.not_prefix:,} rows."
            )
        return lines + [f"Problem: {problem}" for problem in self.problems] + self.first_not_prefix


def check_export(path: Path, trainer: Trainer, renderer: Renderer, max_length: int | None = None) -> Findings:
    findings = Findings(trainer.name, max_length or trainer.default_length)
    renderer = renderer.at(datetime.now())
    for number, row in enumerate(_rows(path, trainer), 1):
        if trainer.kwargs_setting:
            findings.unread_kwargs += renderer.given(row[TEMPLATE_KWARGS]) is not renderer
        if EPISODE_COLUMNS[0] in row:
            _count_episodes(findings, packed_pair(renderer, row), renderer)
        else:
            _count(findings, number, sequences_of(row, trainer, renderer), renderer)
            said = (each for key in trainer.replies if isinstance(row[key], list) for each in row[key])
            findings.scored_observations += any(message["role"] != "assistant" for message in said)
    if trainer.setting and (findings.dropped or findings.cut):
        findings.setting = trainer.setting.format(findings.longest)
    findings.problems = list(_problems(findings, renderer))
    return findings


def _count_episodes(findings: Findings, packed: dict[str, list[int]], renderer: Renderer) -> None:
    length = longest_sequence(packed)
    findings.rows += 1
    findings.episodes += 1
    findings.longest = max(findings.longest, length)
    findings.dropped += length > (findings.max_length or length)
    findings.leading_bos[
        leading_count(packed["chosen_input_ids"], renderer.files.special_id("bos_token"))
    ] += 1


def _count(findings: Findings, number: int, ids: Sequences, renderer: Renderer) -> None:
    findings.rows += 1
    findings.longest = max(findings.longest, ids.length)
    if findings.max_length and ids.length > findings.max_length:
        no_room = len(ids.prompt) >= findings.max_length
        findings.dropped += no_room
        findings.cut += not no_room
    findings.leading_bos[leading_count(ids.prompt, renderer.files.special_id("bos_token"))] += 1
    starts = [shared_prefix_length(ids.prompt, whole) for whole in ids.wholes]
    eos = renderer.files.special_id("eos_token")
    findings.reply_eos.update(
        sum(token == eos for token in whole[start:]) for whole, start in zip(ids.wholes, starts, strict=True)
    )
    if starts and min(starts) < len(ids.prompt):
        findings.not_prefix += 1
        if not findings.first_not_prefix:
            whole = Tokens("prompt and reply", ids.wholes[starts.index(min(starts))])
            difference = TokenDifference(whole, Tokens("the prompt alone", ids.prompt), renderer.decode)
            lines = [*difference.describe(), *between_turns(difference).describe()]
            findings.first_not_prefix = [f"  Row {number}:", *(f"  {line}" for line in lines)]


def _problems(findings: Findings, renderer: Renderer) -> Iterator[str]:
    if not findings.rows:
        yield "the file has no rows."
    if findings.dropped or findings.cut:
        fate = "refused" if findings.trainer == "verl" or findings.episodes else "dropped"
        fix = (
            f"{findings.setting} keeps them all"
            if findings.setting
            else f"they need {findings.longest:,} tokens"
        )
        yield f"{findings.dropped:,} rows would be {fate} and {findings.cut:,} cut; {fix}."
    if doubled := sum(rows for count, rows in findings.leading_bos.items() if count > 1):
        yield f"{doubled:,} rows start with a doubled BOS. Remove it from the prompt: the tokenizer adds one."
    opening = renderer.encode(renderer.render([{"role": "user", "content": "?"}]))
    if not leading_count(opening, renderer.files.special_id("bos_token")) and findings.leading_bos[1]:
        yield (
            f"the trainer puts a BOS before {findings.leading_bos[1]:,} rows that the chat template does not "
            "write, so the model was sampled without it."
        )
    if endless := findings.reply_eos[0]:
        eos = renderer.files.special_tokens(["eos_token"]).get("eos_token")
        yield (
            f"{endless:,} replies lack the tokenizer's EOS, {eos!r}. The template ends a turn with "
            f"{renderer.reply_ending!r}; make that the EOS, or stop on it when sampling."
        )
    if findings.scored_observations:
        yield (
            f"in {findings.scored_observations:,} rows a reply holds observations, which the trainer would "
            "learn to write. Run the workflow again to export them with a mask."
        )
    if findings.unread_kwargs:
        yield (
            f"{findings.trainer} ignores the {TEMPLATE_KWARGS} of {findings.unread_kwargs:,} rows. Set them "
            f"in {TRAINERS[findings.trainer].kwargs_setting}, and check with --chat-template-kwargs."
        )
    if findings.not_prefix:
        yield f"in {findings.not_prefix:,} rows the prompt's tokens are not a prefix of prompt and reply."


def _rows(path: Path, trainer: Trainer) -> Iterator[dict[str, Any]]:
    for number, row in enumerate(_records(path), 1):
        of_episodes = trainer.replies == SIDES and isinstance(row, dict) and EPISODE_COLUMNS[0] in row
        columns = ("prompt", *(EPISODE_COLUMNS if of_episodes else trainer.replies))
        where = f"{path}, row {number}"
        needed = (*columns, "label") if trainer.name == "kto" else columns
        if missing := [key for key in needed if not isinstance(row, dict) or key not in row]:
            raise InputError(f"{where}: {trainer.name} needs the column `{missing[0]}`. Is --trainer right?")
        kind = str if isinstance(row["prompt"], str) and not of_episodes else list[Message]
        try:
            for key in columns:
                msgspec.convert(row[key], kind)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{where}: {', '.join(columns)} must be all text or all messages: {error}."
            ) from None
        for key in EPISODE_COLUMNS if of_episodes else ():
            if not any(message["role"] == "assistant" for message in row[key]):
                raise InputError(f"{where}: `{key}` holds no reply of the assistant's.")
        tools, arguments = row.get("tools"), row.get(TEMPLATE_KWARGS)
        if not isinstance(arguments, dict | None):
            raise InputError(f"{where}: `{TEMPLATE_KWARGS}` must be an object.")
        yield {key: row[key] for key in columns} | {
            "tools": json.loads(tools) if isinstance(tools, str) else tools,
            TEMPLATE_KWARGS: arguments,
        }


def _records(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"{path}: there is no such file.")
    if path.suffix == ".parquet":
        with open_table(path) as table:
            for batch in table.iter_batches(1024):
                yield from parquet_rows(batch)
    else:
        yield from read_jsonl(path)
