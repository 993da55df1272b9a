"""Rows of messages as strings, for a trainer whose own chat template would give other tokens."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.stages import Stage
from rollmill.core.progress import say
from rollmill.exports.stored_groups import ExportRow
from rollmill.prompts.renderer import CHAT_FORMATS, Renderer

REPLY_COLUMNS = ("completion", "chosen", "rejected")


def as_strings(rows: Iterable[ExportRow], model: Model, renderer: Renderer) -> Iterator[ExportRow]:
    """Trainers let the tokenizer put BOS before a string, so a prompt is written without its own."""
    if renderer.has_tokenizer:
        added = renderer.files.added_opening
    else:
        added = CHAT_FORMATS[model.chat_format].bos if model.chat_format else ""
    for row in rows:
        prompt, tools = row["prompt"], row.get("tools")
        replies = {key: renderer.continuation(prompt, row[key], tools) for key in REPLY_COLUMNS if key in row}
        columns = {key: value for key, value in row.items() if key != "tools"}  # the text shows them
        yield columns | {"prompt": renderer.render(prompt, tools).removeprefix(added)} | replies


def remind_of_template(config: Config, stage: Stage, path: Path) -> None:
    """For messages that cannot be rendered, because they are written before any model is fetched."""
    if template := config.models[stage.model].chat_template:
        say(f"{path}: stage '{stage.name}' samples with {template}. Give the trainer that chat template too.")


def why_messages_mislead(row: ExportRow, renderer: Renderer) -> str | None:
    """Why a trainer that applies the model's own template to this row would not see what was sampled."""
    if renderer.prints_date:
        return "the chat template prints the date, which rollmill pins and a trainer does not"
    reply = next(row[key] for key in REPLY_COLUMNS if key in row)
    whole = renderer.render(row["prompt"] + reply, row.get("tools"), add_generation_prompt=False)
    if not whole.startswith(renderer.render(row["prompt"], row.get("tools"))):
        return "the chat template shows the prompt differently once a reply follows it"
    return None
