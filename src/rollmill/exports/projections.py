"""Writes everything that one round's train tree gives."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.core.progress import log, say
from rollmill.exports.advantage_rows import advantage_rows
from rollmill.exports.check import check_export
from rollmill.exports.choices import choice_rows
from rollmill.exports.completions import kto_rows, sft_rows
from rollmill.exports.manifest import write_manifest
from rollmill.exports.paths import (
    Dataset,
    export_files,
    mixes_temperatures,
    opening_stages,
    rl_folder,
    round_folder,
    tree_datasets,
)
from rollmill.exports.preferences import as_comparison, pair_rows
from rollmill.exports.rendered import as_strings, why_messages_mislead
from rollmill.exports.rl import fill_rl_folder
from rollmill.exports.stored_groups import ExportRow, stored_groups
from rollmill.exports.tokens import packed_pair
from rollmill.exports.trainers import TRAINERS
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.group_rewards import is_mixed
from rollmill.rollout.stored import model_files, shards
from rollmill.store.atomic import read_jsonl, write_jsonl

# A trainer closes a reply with up to this many tokens that the engine did not count.
CLOSING_TOKENS = 4

_KIND_BY_TRAINER = {"sft": "sft", "kto": "kto", "dpo": "pairs", "orpo": "pairs"}


def write_exports(config: Config, tree: Tree) -> None:
    facts: dict[Path, ExportRow] = {
        dataset.path: _Writer(config, tree, dataset).write() for dataset in tree_datasets(config, tree)
    }
    if config.exports.mixed_only:
        facts |= fill_rl_folder(rl_folder(config, tree.round), _mixed_tasks(config, tree))
    for stage in config.stages:
        if stage.many_turn and config.exports.groups is None and mixes_temperatures(stage):
            say(f"Stage '{stage.name}' mixes temperatures, so its groups are not exported.")
    models = {
        stage.name: {
            "name": config.models[stage.model].model or config.models[stage.model].served_name,
            "fingerprint": model_files(config, tree.round, stage.name).fingerprint,
        }
        for stage in config.stages
    }
    folder = round_folder(config, tree.round)
    write_manifest(config, folder, export_files(config, tree), facts, round=tree.round.name, models=models)


def _mixed_tasks(config: Config, tree: Tree) -> set[str]:
    return {
        group.task.task_id
        for stage in opening_stages(config)
        for group in stored_groups(config, tree, stage)
        if is_mixed(group.for_advantages(extra_draws=False).members)
    }


class _Writer:
    """Writes one data set in each of its forms, and reports what a trainer would make of it."""

    def __init__(self, config: Config, tree: Tree, dataset: Dataset) -> None:
        self._config, self._tree, self._dataset = config, tree, dataset
        self._model = config.models[dataset.stage.model]
        self._counts = Counter[str]()

    def write(self) -> ExportRow:
        """Returns the counts for the manifest."""
        dataset = self._dataset
        rows = write_jsonl(dataset.path, self._rows())
        if dataset.rendered and dataset.pairs_episodes:  # a string has no place for a mask
            write_jsonl(
                dataset.rendered, (row | packed_pair(self._renderer, row) for row in read_jsonl(dataset.path))
            )
        elif dataset.rendered:
            write_jsonl(dataset.rendered, as_strings(read_jsonl(dataset.path), self._model, self._renderer))
        if dataset.tinker:
            write_jsonl(dataset.tinker, map(as_comparison, read_jsonl(dataset.path)))
        self._report(rows)
        return {"rows": rows, **self._counts, **(self._checks() if rows else {})}

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(
            self._model, model_files(self._config, self._tree.round, self._dataset.stage.name).folder
        )

    def _rows(self) -> Iterator[ExportRow]:
        config, dataset = self._config, self._dataset
        if dataset.stage.selects and dataset.kind in ("pairs", "sft"):
            as_pairs, by_set = dataset.kind == "pairs", {e.name: e.max_per_group for e in config.pairs}
            sets = by_set[dataset.path.stem] if as_pairs else config.exports.sft_per_group
            return self._measured(
                choice_rows(config, self._tree, dataset.stage, self._renderer, sets, as_pairs=as_pairs)
            )
        if dataset.kind == "pairs":
            rows = pair_rows(config, self._tree, dataset.path.stem, dataset.stage.name, self._renderer)
            return rows if dataset.pairs_episodes else self._measured(rows)  # their trainer cuts nothing
        groups = stored_groups(config, self._tree, dataset.stage)
        match dataset.kind:
            case "groups":
                whole = (
                    each for shard in shards(config, self._tree) for each in shard.samples(dataset.stage.name)
                )
                return advantage_rows(groups, whole, self._renderer, config.exports, self._counts)
            case "kto":
                return self._measured(kto_rows(groups, self._renderer))
            case "sft":
                return self._measured(sft_rows(groups, config.exports.sft_per_group, self._renderer))
        raise NotImplementedError(f"no rows are defined for a tree's `{dataset.kind}` export")

    def _measured(self, rows: Iterable[ExportRow]) -> Iterator[ExportRow]:
        """Lengths come from the engine's counts, which cost nothing; tokenising again would."""
        counts = self._counts
        for row in rows:
            if (length := row["sampled_tokens"]) is None:
                counts["unmeasured"] += 1
            else:
                counts["over_max_length"] += length > self._config.exports.max_length
                counts["longest"] = max(counts["longest"], length)
            if "label" in row:
                counts["desirable"] += row["label"]
            yield row

    def _report(self, rows: int) -> None:
        dataset, counts, settings = self._dataset, self._counts, self._config.exports
        if dataset.kind == "groups":
            constant, total = counts["constant_groups"], counts["groups"]
            fate = "left out" if settings.drop_constant_groups else "kept, with zero advantages"
            log(f"{dataset.path}: {constant:,} of {total:,} groups are constant ({fate}).")
        if retokenized := counts["retokenized_samples"]:
            say(
                f"Warning: {dataset.path}: the server gave no token ids for {retokenized:,} "
                "samples. Their text was tokenised again, and they have no log-probabilities."
            )
        if absent := counts["samples_without_tokens"]:
            say(
                f"Warning: {dataset.path}: {absent:,} samples have no line, as the model wrote no token. "
                "Their prompts may overflow its context."
            )
        if counts["over_max_length"]:
            say(
                f"Warning: {dataset.path}: {counts['over_max_length']:,} of {rows:,} rows are over "
                f"{settings.max_length:,} tokens, where TRL drops or cuts them. "
                f"Train with max_length={counts['longest'] + CLOSING_TOKENS} to keep them whole."
            )
        if dataset.pairs_episodes:
            log(f"{dataset.path}: train on these episodes with rollmill.training.episodes.EpisodeDPOTrainer.")
            if settings.tinker:
                say(f"{dataset.path} has no form for Tinker, whose DPO scores only an episode's last reply.")
        elif rows and dataset.kind != "groups" and not dataset.rendered:
            first = next(read_jsonl(dataset.path))
            if reason := why_messages_mislead(first, self._renderer):
                say(f"Warning: {dataset.path}: {reason}. Set `exports.rendered: true` for exact strings.")

    def _checks(self) -> ExportRow:
        path, settings = self._dataset.rendered or self._dataset.path, self._config.exports
        checks = {}
        for name in settings.check:
            if _KIND_BY_TRAINER[name] == self._dataset.kind:
                findings = check_export(path, TRAINERS[name], self._renderer, settings.max_length)
                say("\n  ".join([f"{path}:", *findings.describe()]))
                checks[name] = vars(findings)
        return {"checks": checks} if checks else {}
