"""Writes each export in its forms, says what a trainer would make of it, and lists it in a manifest."""

import json
import platform
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from itertools import islice
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.ids import digest, file_digest
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.core.progress import log, say
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.loader import Environments
from rollmill.exports import rows as makers
from rollmill.exports.card import without_local_paths, write_card
from rollmill.exports.check import TRAINERS, check_export
from rollmill.exports.paths import (
    MANIFEST,
    Dataset,
    datasets,
    export_files,
    gold_folder,
    gold_sft_files,
    mixes_temperatures,
    opening_stages,
    rl_folder,
    round_folder,
)
from rollmill.exports.rl import fill_rl_folder, write_validation
from rollmill.exports.rows import REPLY_COLUMNS, ExportRow, RowSource, template_column, trainable_tasks
from rollmill.exports.tokens import EPISODE_COLUMNS
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.shard import model_files
from rollmill.store.atomic import read_jsonl, write_json, write_jsonl, write_jsonl_by_task
from rollmill.store.layout import Layout
from rollmill.store.tables import task_ids

# A trainer closes a reply with up to this many tokens that the engine did not count.
CLOSING_TOKENS = 4
CHECKED_ROWS = 256

# Listed, since a model's other settings may hold a key or a private address.
_OF_MODELS = {"engine", "revision", "adapter", "chat_format", "path"}
_SAMPLING = {"name", "k", "temperature", "top_p", "max_tokens"}
_PACKAGES = ("rollmill", "jinja2", "tokenizers", "transformers", "torch", "trl", "vllm")


def write_exports(config: Config, tree: RolloutSet) -> None:
    """Everything that one round's train tree gives."""
    facts = {dataset.path: _write(config, tree, dataset) for dataset in datasets(config, tree)}
    if config.exports.mixed_only:
        facts |= fill_rl_folder(rl_folder(config, tree.round), tree)
    for stage in config.stages:
        if stage.many_turn and config.exports.groups is None and mixes_temperatures(stage):
            say(f"Stage '{stage.name}' mixes temperatures, so its groups are not exported.")
    plan = Plan(config)
    models = {
        stage.name: {
            "name": config.models[stage.model].served_name or config.models[stage.model].model,
            "fingerprint": model_files(config, tree.round, stage.name).fingerprint,
            **config.models[stage.model].model_dump(mode="json", include=_OF_MODELS, exclude_none=True),
            "training": _training(plan, tree.round, stage.name),
        }
        for stage in config.stages
    }
    folder = round_folder(config, tree.round)
    with Environments.of(config) as environments:
        asked = {name: config.models[name] for name in environments.asked(config.stages)}
    settings = {
        "seed": config.seed,
        **({"asked_models": {k: e.served_name or e.model for k, e in asked.items()}} if asked else {}),
        "stages": [
            each.model_dump(mode="json", include=_SAMPLING)
            | each.model_dump(mode="json", exclude_defaults=True, exclude={"system"})
            for each in config.stages
        ],
        "pairs": [each.model_dump(mode="json", exclude_none=True) for each in config.pairs],
    }
    details = {"round": tree.round.name, "models": models, "settings": settings}
    _write_manifest(config, folder, export_files(config, tree), facts, **without_local_paths(details))


def _training(plan: Plan, round_: Round, stage: str) -> list[str]:
    """The steps from the configured model to the weights that were sampled."""
    if not (trained := plan.trained_for(round_, stage)):
        return []
    step = f"{plan.recipes(trained)[stage].method} for {trained.name}"
    return [*_training(plan, trained.previous, stage), step]


def write_rl_prompts(config: Config) -> None:
    """Everything that needs no sampling: the first stages' prompts, and any gold replies to them."""
    folder = rl_folder(config)
    _write_manifest(config, folder.path, folder.files, fill_rl_folder(folder))
    write_validation(config)
    for stage in opening_stages(config):
        _remind_of_template(config, stage, folder.prompts)
        if arguments := config.models[stage.model].chat_template_kwargs:
            say(
                f"{folder.prompts}: RL trainers take no template arguments from a file. Give "
                f"{json.dumps(arguments)} as TRL's `chat_template_kwargs` or verl's "
                "`data.apply_chat_template_kwargs`."
            )
    if facts := {dataset.path: _write(config, None, dataset) for dataset in datasets(config)}:
        _write_manifest(config, gold_folder(config), gold_sft_files(config), facts)


def _write(config: Config, tree: RolloutSet | None, dataset: Dataset) -> ExportRow:
    """Returns the counts for the manifest."""
    source = RowSource(config, tree, dataset.stage, dataset.path.stem)
    column = template_column(config, dataset.stage)
    made = (row | column for row in getattr(makers, dataset.export.rows)(source))
    rows = write_jsonl_by_task(dataset.path, made, task_ids(Layout(config.output).tasks))
    for form, path in dataset.forms.items():
        write_jsonl(path, getattr(makers, form.rows)(source, read_jsonl(dataset.path)))
    _report_counts(source, dataset.path, rows)
    if not tree:
        log(f"{dataset.path}: {rows:,} rows")
        _remind_of_template(config, dataset.stage, dataset.path)
    elif rows:
        # A template may treat one conversation unlike another, while a template's own prompts are all alike.
        some = islice(read_jsonl(dataset.path), CHECKED_ROWS if dataset.stage.messages else 1)
        _report_shape(source, dataset, list(some))
    return {"rows": rows, **source.counts, **(_checks(source, dataset) if rows else {})}


def _report_counts(source: RowSource, path: Path, rows: int) -> None:
    counts, settings = source.counts, source.config.exports
    if counts["groups"]:
        constant, total = counts["constant_groups"], counts["groups"]
        fate = "left out" if settings.drop_constant_groups else "kept, with zero advantages"
        log(f"{path}: {constant:,} of {total:,} groups are constant ({fate}).")
    if retokenized := counts["retokenized_samples"]:
        say(
            f"Warning: {path}: the server gave no token ids for {retokenized:,} "
            "samples. Their text was tokenised again, and they have no log-probabilities."
        )
    if absent := counts["samples_without_tokens"]:
        say(
            f"Warning: {path}: {absent:,} samples have no line, as the model wrote no token. "
            "Their prompts may overflow its context."
        )
    if counts["over_max_length"]:
        say(
            f"Warning: {path}: {counts['over_max_length']:,} of {rows:,} rows are over "
            f"{settings.max_length:,} tokens, where TRL drops or cuts them. "
            f"Train with max_length={counts['longest'] + CLOSING_TOKENS} to keep them whole."
        )


def _report_shape(source: RowSource, dataset: Dataset, rows: list[ExportRow]) -> None:
    path, row = dataset.path, rows[0]
    reasons = filter(None, (_why_messages_mislead(each, source.renderer) for each in rows))
    if source.renderer.template_kwargs and any(form.folder == "tinker" for form in dataset.forms):
        say(f"{path}: Tinker takes no `chat_template_kwargs`. Choose the renderer that matches them.")
    if EPISODE_COLUMNS[0] in row:
        log(f"{path}: train on these episodes with rollmill.training.episodes.EpisodeDPOTrainer.")
        if source.config.exports.tinker:
            say(f"{path} has no form for Tinker, whose DPO scores only an episode's last reply.")
    elif "prompt" in row and not dataset.rendered and (reason := next(reasons, "")):
        say(f"Warning: {path}: {reason}. Set `exports.rendered: true` for exact strings.")


def _remind_of_template(config: Config, stage: Stage, path: Path) -> None:
    """For messages that cannot be rendered, because they are written before any model is fetched."""
    if template := config.models[stage.model].chat_template:
        say(f"{path}: stage '{stage.name}' samples with {template}. Give the trainer that chat template too.")


def _why_messages_mislead(row: ExportRow, renderer: Renderer) -> str | None:
    """Why a trainer that applies the model's own template to this row would not see what was sampled."""
    if renderer.prints_date:
        return "the chat template prints the date, which rollmill pins and a trainer does not"
    if not (reply := next((row[key] for key in REPLY_COLUMNS if key in row), None)):
        return None
    whole = renderer.render(row["prompt"] + reply, row.get("tools"), add_generation_prompt=False)
    if not whole.startswith(renderer.render(row["prompt"], row.get("tools"))):
        return "the chat template shows the prompt differently once a reply follows it"
    return None


def _checks(source: RowSource, dataset: Dataset) -> ExportRow:
    path, settings = dataset.rendered or dataset.path, source.config.exports
    checks = {}
    for name in (each for each in settings.check if each in dataset.export.trainers):
        findings = check_export(path, TRAINERS[name], source.renderer, settings.max_length)
        say("\n  ".join([f"{path}:", *findings.describe()]))
        checks[name] = vars(findings)
    return {"checks": checks} if checks else {}


def _write_manifest(
    config: Config, folder: Path, files: Iterable[Path], facts: Mapping[Path, ExportRow], **details: object
) -> None:
    """`facts` holds the counts of those files that have any. The same inputs give the same bytes."""
    listed = [path for path in files if path != folder / MANIFEST]
    tasks = [
        replace(task, inputs_json=digest(task.inputs_json)) for task in trainable_tasks(config)
    ]  # not bulky
    manifest = {
        "split": TRAIN_SPLIT,
        "config_digest": digest(config.model_dump(mode="json", exclude={"output", "cache"})),
        **details,
        "data": _data(config, tasks),
        "rule": ", ".join(sorted({task.shown.rule for task in tasks if task.shown.rule})),
        "grading": config.grading.model_dump(mode="json"),
        "versions": _versions(),
        "files": {
            path.relative_to(folder).as_posix(): {"digest": file_digest(path), **facts.get(path, {})}
            for path in listed
        },
    }
    write_json(folder / MANIFEST, manifest)
    write_card(config)


def _data(config: Config, tasks: list[Task]) -> ExportRow:
    sources = [source.path for source in config.data if source.split == TRAIN_SPLIT]
    return {
        "files": without_local_paths({str(path): file_digest(path) for path in sources if path.is_file()}),
        "trainable_tasks": len(tasks),
        "tasks_digest": digest({t.task_id: (t.inputs_json, t.target_json, t.content_digest) for t in tasks}),
        "contents": {task.shown.subject or task.task_id: task.content_digest for task in tasks},
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
