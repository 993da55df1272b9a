"""RL prompts for TRL and verl. They need the tasks and the first stage's template, and no model."""

import json
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.core.config import Config
from rollmill.core.config.references import require_known
from rollmill.core.generation import Message
from rollmill.core.plan import RolloutSet
from rollmill.core.progress import log, say
from rollmill.core.task import TRAIN_SPLIT, Task, pack
from rollmill.exports.paths import (
    RlFolder,
    opening_stages,
)
from rollmill.exports.rows import ExportRow, RowSource, string_rows, template_column, trainable_tasks
from rollmill.prompts.messages import is_plain
from rollmill.rollout.groups import is_mixed
from rollmill.rollout.render import opening_messages, opening_stage
from rollmill.store.atomic import read_jsonl, replacing, write_jsonl, write_text
from rollmill.store.layout import Layout
from rollmill.store.tables import BATCH_ROWS, read_rows, schema_of, write_rows

STAND_INS = 16
COMPUTE_SCORE = '''"""verl's reward function. Name this file in `reward.custom_reward_function.path`."""

from functools import partial
from pathlib import Path

from rollmill.reward import verl

compute_score = partial(verl.compute_score, results=Path(__file__).absolute().parent / "{results}")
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


def write_validation(config: Config) -> None:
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
    _write_for_verl(layout.rl_validation, tasks, lambda: (_row(config, task) for task in tasks.values()))
    caveat = ", which is not held out: its score only shows that training runs" * (split == TRAIN_SPLIT)
    log(f"{layout.rl_validation}: {len(tasks):,} prompts of '{split}' for verl to validate on{caveat}")


def _takes_one_turn(config: Config, task: Task) -> bool:
    stages = config.stages_for(task.environment, task.family)
    return bool(stages) and not stages[0].many_turn


def _row(config: Config, task: Task) -> ExportRow:
    row = {"prompt": opening_messages(config, task), "task_id": task.task_id, "family": task.family}
    return row | template_column(config, opening_stage(config, task))


def fill_rl_folder(folder: RlFolder, tree: RolloutSet | None = None) -> dict[Path, ExportRow]:
    """With a tree, keeps only the tasks whose rewards differed in it. Returns the counts for a manifest."""
    config = folder.config
    tasks, left_out = _select(config, _mixed_tasks(config, tree) if tree else None)
    write_jsonl(
        folder.prompts, (_row(config, task) for task in trainable_tasks(config) if task.task_id in tasks)
    )
    _write_for_verl(folder.parquet, tasks, lambda: read_jsonl(folder.prompts))
    write_text(
        folder.compute_score, COMPUTE_SCORE.format(results=os.path.relpath(config.output, folder.path))
    )

    def rows_of(stage: str) -> Iterator[ExportRow]:
        own = {task_id for task_id, task in tasks.items() if opening_stage(config, task).name == stage}
        return (row for row in read_jsonl(folder.prompts) if row["task_id"] in own)

    for name, path in folder.by_stage.items():
        write_jsonl(path, rows_of(name))
    for name, path in folder.rendered.items():
        source = RowSource(config, tree, config.stage(name))
        write_jsonl(path, string_rows(source, rows_of(name)))
        if name in folder.chat_templates:
            write_text(folder.chat_templates[name], source.renderer.template().source)

    families = Counter(task.family for task in tasks.values())
    log(f"{folder.prompts}: {len(tasks):,} RL prompts" + (f" ({_listed(families)})" if families else ""))
    for reason, counts in left_out.items():
        say(f"{folder.prompts}: left out as {reason.replace('_', '-')}: {_listed(counts)}")
    return {folder.prompts: {"rows": len(tasks), "families": families, "left_out": left_out}}


def _mixed_tasks(config: Config, tree: RolloutSet) -> set[str]:
    return {
        group.task.task_id
        for stage in opening_stages(config)
        for group in RowSource(config, tree, stage).groups()
        if is_mixed(group.for_advantages(extra_draws=False).members)
    }


def _select(config: Config, mixed: Container[str] | None) -> tuple[dict[str, Task], dict[str, Counter[str]]]:
    """The tasks to write, and the families of the others by reason."""
    candidates = [task.for_grading() for task in trainable_tasks(config)]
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


def _write_for_verl(path: Path, tasks: dict[str, Task], rows: Callable[[], Iterable[ExportRow]]) -> None:
    """Messages with calls go in Arrow's JSON type, which `datasets` decodes. In a struct each would gain the
    others' fields and arguments as nulls, and a chat template would print those."""
    if all(is_plain(row["prompt"]) for row in rows()):
        write_rows(path, VerlRow, _verl_rows(tasks, rows()))
        return
    plain, made = schema_of(VerlRow), _verl_rows(tasks, rows())
    schema = plain.set(plain.get_field_index("prompt"), pa.field("prompt", pa.list_(pa.json_())))
    with (
        replacing(path) as scratch,
        pq.ParquetWriter(scratch.absolute(), schema, compression="zstd") as writer,
    ):
        while batch := list(islice(made, BATCH_ROWS)):
            texts = [asdict(row) | {"prompt": list(map(json.dumps, row.prompt))} for row in batch]
            writer.write_batch(pa.RecordBatch.from_pylist(texts).cast(schema))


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
