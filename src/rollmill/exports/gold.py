"""SFT rows that answer a first stage's prompts with right replies, for a cold start."""

from collections.abc import Iterator

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.progress import log
from rollmill.environments.blame import blaming
from rollmill.environments.loader import Environments
from rollmill.exports.manifest import write_manifest
from rollmill.exports.paths import gold_datasets, gold_folder, gold_sft_files
from rollmill.exports.rendered import as_strings, remind_of_template
from rollmill.exports.rl import trainable_tasks
from rollmill.exports.stored_groups import ExportRow, assistant
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.render import opening_messages, opening_stage
from rollmill.store.atomic import read_jsonl, write_jsonl


def write_gold_sft(config: Config) -> None:
    facts = {}
    for dataset in gold_datasets(config):
        count = write_jsonl(dataset.path, _gold_rows(config, dataset.stage))
        facts[dataset.path] = {"rows": count}
        log(f"{dataset.path}: {count:,} rows")
        remind_of_template(config, dataset.stage, dataset.path)
        if dataset.rendered:
            model = config.models[dataset.stage.model]
            write_jsonl(dataset.rendered, as_strings(read_jsonl(dataset.path), model, Renderer(model, None)))
    if facts:
        write_manifest(config, gold_folder(config), gold_sft_files(config), facts)


def _gold_rows(config: Config, stage: Stage) -> Iterator[ExportRow]:
    with Environments.of(config) as environments:
        environment = environments[stage.environment]
        for task in trainable_tasks(config):
            with blaming(environment, "solution", f"task '{task.task_id}'"):
                reply = environment.solution(task) if opening_stage(config, task) == stage else None
            if reply:
                yield {
                    "prompt": opening_messages(config, task),
                    "completion": assistant(str(reply)),
                    "task_id": task.task_id,
                    "family": task.family,
                    "stage": stage.name,
                }
