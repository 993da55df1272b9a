"""RL prompts for TRL and verl. They need the tasks and the first stage's template, and no model."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.references import require_known
from rollmill.core.generation import Message
from rollmill.core.progress import log, say
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.ground_truth import pack
from rollmill.exports.manifest import write_manifest
from rollmill.exports.paths import (
    RlFolder,
    opening_stages,
    refuse_rl_prompts,
    require_train,
    rl_folder,
)
from rollmill.exports.rendered import as_strings, remind_of_template
from rollmill.exports.stored_groups import ExportRow
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.render import opening_messages, opening_stage
from rollmill.rollout.stored import model_files
from rollmill.store.atomic import read_jsonl, write_jsonl, write_text
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows, write_rows

STAND_INS = 16
COMPUTE_SCORE = '''"""verl's reward function. Name this file in `reward.custom_reward_function.path`."""

from rollmill.reward.verl import compute_score

__all__ = ["compute_score"]
'''


@dataclass(frozen=True)
class RewardModel:
    style: str
    ground_truth: str


@dataclass(frozen=True)
class ExtraInfo:
    index: int
    task_id: str
    family: str
    split: str


@dataclass(frozen=True)
class VerlRow:
    data_source: str  # verl reports its metrics by this column
    prompt: list[Message]
    ability: str
    reward_model: RewardModel
    extra_info: ExtraInfo


def write_rl_prompts(config: Config, split: str = TRAIN_SPLIT) -> None:
    require_train(split)
    if TRAIN_SPLIT not in config.splits:
        refuse_rl_prompts()
    folder = rl_folder(config)
    write_manifest(config, folder.path, folder.files, fill_rl_folder(folder))
    _write_validation(config)
    for stage in opening_stages(config):
        remind_of_template(config, stage, folder.prompts)


def _write_validation(config: Config) -> None:
    """verl does not start without a validation file, so with no held-out split it gets a few train tasks."""
    layout = Layout(config.output)
    for split in sorted(config.splits, key=lambda name: name == TRAIN_SPLIT):
        usable = (
            task
            for task in read_rows(layout.tasks, Task)
            if task.split == split and not task.excluded and _takes_one_turn(config, task)
        )
        tasks = {task.task_id: task for task in islice(usable, STAND_INS if split == TRAIN_SPLIT else None)}
        if tasks:
            break
    write_rows(layout.rl_validation, VerlRow, _verl_rows(tasks, (_row(config, t) for t in tasks.values())))
    caveat = ", which is not held out: its score only shows that training runs" * (split == TRAIN_SPLIT)
    log(f"{layout.rl_validation}: {len(tasks):,} prompts of '{split}' for verl to validate on{caveat}")


def _takes_one_turn(config: Config, task: Task) -> bool:
    stages = config.stages_for(task.environment, task.family)
    return bool(stages) and not stages[0].many_turn


def _row(config: Config, task: Task) -> ExportRow:
    return {"prompt": opening_messages(config, task), "task_id": task.task_id, "family": task.family}


def fill_rl_folder(folder: RlFolder, mixed: Container[str] | None = None) -> dict[Path, ExportRow]:
    """With `mixed`, keeps only those task ids. Returns the counts for a manifest."""
    config = folder.config
    tasks, left_out = _select(config, mixed)
    write_jsonl(
        folder.prompts, (_row(config, task) for task in trainable_tasks(config) if task.task_id in tasks)
    )
    write_rows(folder.parquet, VerlRow, _verl_rows(tasks, read_jsonl(folder.prompts)))
    write_text(folder.compute_score, COMPUTE_SCORE)

    def rows_of(stage: str) -> Iterator[ExportRow]:
        own = {task_id for task_id, task in tasks.items() if opening_stage(config, task).name == stage}
        return (row for row in read_jsonl(folder.prompts) if row["task_id"] in own)

    for name, path in folder.by_stage.items():
        write_jsonl(path, rows_of(name))
    for name, path in folder.rendered.items():
        model = config.models[config.stage(name).model]
        files = model_files(config, folder.mixed_in, name).folder if folder.mixed_in else None
        renderer = Renderer(model, files)
        write_jsonl(path, as_strings(rows_of(name), model, renderer))
        if name in folder.chat_templates:
            write_text(folder.chat_templates[name], renderer.template().source)

    families = Counter(task.family for task in tasks.values())
    log(f"{folder.prompts}: {len(tasks):,} RL prompts" + (f" ({_listed(families)})" if families else ""))
    for reason, counts in left_out.items():
        say(f"{folder.prompts}: left out as {reason.replace('_', '-')}: {_listed(counts)}")
    return {folder.prompts: {"rows": len(tasks), "families": families, "left_out": left_out}}


def trainable_tasks(config: Config, *, without: tuple[str, ...] = ()) -> Iterator[Task]:
    stored = read_rows(Layout(config.output).tasks, Task, without=without)
    return (task for task in stored if task.split == TRAIN_SPLIT and task.trainable)


def _select(config: Config, mixed: Container[str] | None) -> tuple[dict[str, Task], dict[str, Counter[str]]]:
    """The tasks to write, and the families of the others by reason."""
    candidates = list(trainable_tasks(config, without=("schema", "ready_prompt")))
    wanted = config.exports.families
    for family in wanted or ():
        require_known("exports.families", "family of trainable tasks", family, {t.family for t in candidates})
    kept: dict[str, Task] = {}
    left_out: dict[str, Counter[str]] = {}
    for task in candidates:
        stages = config.stages_for(task.environment, task.family)
        reasons = {
            "unlisted": wanted and task.family not in wanted,
            "stageless": not stages,
            "many_turn": stages and stages[0].many_turn,
            "unmixed": mixed is not None and task.task_id not in mixed,
        }
        if reason := next((name for name, applies in reasons.items() if applies), None):
            left_out.setdefault(reason, Counter())[task.family] += 1
        else:
            kept[task.task_id] = task
    return kept, left_out


def _verl_rows(tasks: dict[str, Task], rows: Iterable[ExportRow]) -> Iterator[VerlRow]:
    for index, row in enumerate(rows):
        task = tasks[row["task_id"]]
        yield VerlRow(
            data_source=task.family,
            prompt=row["prompt"],
            ability=task.environment,
            reward_model=RewardModel("rule", pack(task)),
            extra_info=ExtraInfo(index, task.task_id, task.family, task.split),
        )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{family} {count:,}" for family, count in sorted(counts.items()))
