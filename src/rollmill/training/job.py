"""The training job: one stage's weights for one round, by TRL or by the user's own program."""

import asyncio
import os
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.references import require_known
from rollmill.core.config.stages import Stage
from rollmill.core.config.training import PLACEHOLDER, Recipe
from rollmill.core.errors import ConfigError, InfrastructureError, InputError
from rollmill.core.generation import ModelFiles
from rollmill.core.ids import digest, file_digest
from rollmill.core.plan import Plan, Round
from rollmill.core.progress import say
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.engines import adapters
from rollmill.engines.checkpoints import ADAPTER, MODEL, declared_context, file_names
from rollmill.engines.fetching import local_model, weights_digest
from rollmill.engines.gpus import Lease, lease_gpus
from rollmill.environments.loader import typed
from rollmill.exports.paths import training_file
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.shard import fetched_files, model_files
from rollmill.store.atomic import read_jsonl, write_json, write_jsonl
from rollmill.store.cache import RECORD_NAME
from rollmill.store.layout import Layout
from rollmill.store.secrets import hidden
from rollmill.store.tables import read_rows
from rollmill.training.adapters import ADAPTERS_FOLDER, cached_adapter
from rollmill.training.examples import Encoder, Example, within_length
from rollmill.training.frozen import Weights, surroundings
from rollmill.training.groups import PolicyGroups
from rollmill.training.settings import Settings, gpus_taken, resolve
from rollmill.training.weights import (
    TrainingFolder,
    add_tokenizer,
    cached_weights,
    link,
    merge_adapter,
    prepare_for_engines,
    save_stop_ids,
)


def train_stage(
    config: Config,
    round: Round,
    stage: str,
    *,
    threads: int,
    tasks: Path | None = None,
    base: Path | None = None,
    rows: Path | None = None,
    output: Path | None = None,
) -> None:
    """Describes in `output` the weights that `round` samples from, training them if need be."""
    training = Training(config, round, config.stage(stage), threads, tasks, base, rows)
    if training.examples:
        folder = cached_weights(
            config.cache_folder, training.weights_key, training.run, label=training.key, user=config.output
        )
        if not training.renderer.stop:
            save_stop_ids(folder, training.renderer)  # cached weights may have nothing else to stop them
        files = replace(
            local_model(folder, training.model, config.cache_folder), factored=training.factored(folder)
        )
    elif round.index == 0:
        raise InputError(f"{training.key}: {training.why_no_rows}")
    else:
        files, folder = training.base, Path(training.base.adapter or training.base_folder)
        say(
            f"{training.key}: {training.why_no_rows} {round.name} keeps the weights of {round.previous.name}."
        )
    description = output or Layout(config.output).trained_model(round.name, stage)
    link(description.with_suffix(""), folder)
    write_json(description, files)


@dataclass(frozen=True)
class Training:
    config: Config
    round: Round
    stage: Stage
    threads: int
    # Each of these is by default where the layout puts it.
    tasks_file: Path | None = None
    base_file: Path | None = None
    rows_file: Path | None = None

    @cached_property
    def recipe(self) -> Recipe:
        return Plan(self.config).recipes(self.round)[self.stage.name]

    @property
    def key(self) -> str:
        """Where the recipe stands in the configuration."""
        if self.stage.name in self.config.arms.get(self.round.arm or "", ()):
            return f"arms.{self.round.arm}.{self.stage.name}"
        return f"{'train' if self.round.index else 'warm_start'}.{self.stage.name}"

    @property
    def model(self) -> Model:
        return self.config.models[self.stage.model]

    @cached_property
    def base(self) -> ModelFiles:
        if self.base_file:
            return msgspec.json.decode(self.base_file.read_bytes(), type=ModelFiles)
        return model_files(self.config, self.round.previous, self.stage.name)

    @property
    def base_folder(self) -> Path:
        assert self.base.folder, "only a server has none, and it cannot be trained"
        return Path(self.base.folder)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.model, self.base.folder)

    @property
    def seed(self) -> int:
        return Plan(self.config).training_seed(self.round)

    @cached_property
    def settings(self) -> Settings:
        return resolve(self.recipe, self.stage, seed=self.seed, format_stops=self.renderer.stop)

    @cached_property
    def tasks(self) -> Mapping[str, Task]:
        return train_tasks(self.tasks_file or Layout(self.config.output).tasks, self.key, self.recipe)

    @cached_property
    def examples(self) -> list[Example]:
        """In an order that depends on their content alone, and so not on shards or the order of files."""
        rows = self._rows()
        if self.config.exports.mixed_only:  # a first stage's RL prompts come filtered, and lack the column
            signal = self.recipe.signal or self.stage.usual_signal
            rows = (row for row in rows if row.get(f"mixed_{signal}", True))
        fitting = within_length(
            self.key,
            self.recipe,
            map(Encoder(self.renderer).example, rows),
            context=self.model.context_length or declared_context(self.base_folder),
            reply_room=self.stage.max_tokens if self.recipe.method == "grpo" else 0,
        )
        return sorted(fitting, key=self._identity)

    @property
    def why_no_rows(self) -> str:
        among = f" among the families {', '.join(self.recipe.families)}" if self.recipe.families else ""
        if self.stage.selects:
            return f"no task{among} has both a right and a wrong result. Raise `k` above it, or add tasks."
        if any(each.confidence for each in self.config.pairs if each.name == self.recipe.data):
            return (
                f"'{self.recipe.data}' has no pairs{among} that are surely better than luck. Add tasks, or "
                "train on a set by `reward`."
            )
        if self.recipe.method in ("orpo", "dpo"):
            return (
                f"'{self.recipe.data}' has no pairs{among}. A pair needs two samples of one prompt with "
                "different scores: raise `k` or `temperature`, add tasks, or begin with a `warm_start`."
            )
        if self.recipe.method == "grpo" and any(task.trainable for task in self.tasks.values()):
            return f"no task{among} gave it a prompt{' with mixed rewards' * self.config.exports.mixed_only}."
        if self.recipe.data == "best":
            return f"no sample{among} is good enough to imitate. Raise `k`, or begin with a `warm_start`."
        return f"no task{among} is trainable. The columns `excluded` and `flags` of tasks.parquet say why."

    @property
    def weights_key(self) -> str:
        recipe = self.recipe
        how: object = self.settings
        if recipe.command:
            how = recipe.command, [file_digest(path) for path in recipe.command_files()], self.seed
        return digest(
            "weights",
            self.base.fingerprint,
            self.renderer.template().source,
            [self._identity(example) for example in self.examples],
            how,
            self._rewards() if recipe.method == "grpo" else None,
        )

    def run(self, workspace: TrainingFolder) -> None:
        recipe, base = self.recipe, self.base_folder
        say(f"{self.key}: {recipe.method} on {len(self.examples):,} rows, for {self.round.name}.")
        with training_gpus(recipe, self.model) as lease:
            if self.base.adapter:
                # Trainers reload the base from its folder as their reference model.
                merge_adapter(self.base_folder, Path(self.base.adapter), base := workspace.scratch / "base")
            account = {}
            if recipe.command:
                run_command(
                    self.key,
                    recipe.command,
                    self.examples,
                    base=base,
                    renderer=self.renderer,
                    workspace=workspace,
                    seed=self.seed,
                    lease=lease,
                )
            else:
                account = self._fit(base, workspace, lease)
        own = {"train": {"stage": recipe.model_dump(mode="json", exclude_defaults=True)}}
        shown = hidden(own)["train"]["stage"]
        record = {
            "base": self.base.fingerprint,
            "rows": len(self.examples),
            "recipe": shown,
            "settings": None
            if recipe.command
            else replace(self.settings, arguments=self.settings.arguments | shown.get("trl", {})),
        }
        write_json(workspace.output / RECORD_NAME, record | account)

    def factored(self, trained: Path) -> tuple[str, str] | None:
        """The configured model, and the adapter that turns it into these weights."""
        if not (rank := Plan(self.config).trained_rank(self.round, self.stage)):
            return None
        configured = model_files(self.config, Round(-1), self.stage.name)
        base = Path(configured.folder or "")
        rank += adapters.rank(Path(configured.adapter)) if configured.adapter else 0
        adapter = cached_adapter(
            trained, base, weights_digest(self.model, base, self.config.cache_folder), rank
        )
        return (str(base), str(adapter)) if adapter else None

    def _fit(self, base: Path, workspace: TrainingFolder, lease: Lease) -> dict[str, Any]:
        from rollmill.training.fit import Fit, cuda_works

        use_gpu = bool(lease.devices) and cuda_works()
        if not use_gpu and self.recipe.job_gpus(self.model.job_gpus):
            raise ConfigError(
                f"{self.key}.gpus: torch finds no GPU. Install its CUDA build, or set `gpus: 0`."
            )
        fit = Fit(
            key=self.key,
            settings=self.settings,
            examples=self.examples,
            base=base,
            renderer=self.renderer,
            workspace=workspace,
            checkpoint_steps=self.recipe.checkpoint_steps,
            use_gpu=use_gpu,
            threads=self.threads,
        )
        if not self.recipe.is_online:
            return fit.run()
        with self._groups(lease) as groups:
            return replace(fit, online=groups.for_trl()).run()

    @cached_property
    def _weights(self) -> Weights:
        """Every other stage is as the round before left it."""
        config, before = self.config, self.round.previous
        return Weights(
            lambda name: self.base if name == self.stage.name else model_files(config, before, name),
            partial(fetched_files, config),
        )

    @cached_property
    def _offered(self) -> list[Task]:
        """Whole, and in the order of the examples, which depends on their content alone."""
        order = dict.fromkeys(example.row["task_id"] for example in self.examples)
        stored = read_rows(self.tasks_file or Layout(self.config.output).tasks, Task)
        whole = {task.task_id: task for task in stored if task.task_id in order}
        return [whole[task_id] for task_id in order]

    def _groups(self, lease: Lease) -> PolicyGroups:
        kept = {example.row.get("group_id") for example in self.examples}
        return PolicyGroups(
            self.config,
            self.stage.name,
            self.recipe.signal,
            self._offered,
            self._weights,
            threads=self.threads,
            lease=lease,
            max_length=self.recipe.max_length,
            left_out={row.get("group_id") for row in self._rows()} - kept,
        )

    def _rewards(self) -> object:
        """What decides GRPO's rewards, besides its examples."""
        grading = sorted({task.grading or "" for task in self.tasks.values()})
        if not self.recipe.is_online:
            return grading
        others = surroundings(self.config, self.stage, self.recipe.signal, self._weights)
        return grading, others, self.recipe.max_length, [digest(task.inputs_json) for task in self._offered]

    def _rows(self) -> Iterator[dict[str, Any]]:
        path = self.rows_file or training_file(self.config, self.round, self.stage.name)
        return exported_rows(path, self.tasks)

    def _identity(self, example: Example) -> str:
        if self.recipe.method != "grpo":
            return example.digest
        task = self.tasks[example.row["task_id"]]
        return digest(example.digest, typed(task).target_key, task.content_digest or task.definition)


@contextmanager
def training_gpus(recipe: Recipe, model: Model) -> Iterator[Lease]:
    """Leased, so that training does not land on a GPU that an engine is using.

    Inside, this process and its children see the leased GPUs alone. CUDA must not have started yet.
    """
    with asyncio.Runner() as runner:
        held = AsyncExitStack()
        lease = runner.run(held.enter_async_context(lease_gpus(gpus_taken(recipe, model), share=1.0)))
        before = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order that leases are numbered in
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
        try:
            yield lease
        finally:
            if before is None:
                del os.environ["CUDA_VISIBLE_DEVICES"]
            else:
                os.environ["CUDA_VISIBLE_DEVICES"] = before
            runner.run(held.aclose())


def train_tasks(path: Path, key: str, recipe: Recipe) -> dict[str, Task]:
    """The train split's tasks that are in the recipe's families, by id."""
    stored = (task.for_grading() for task in read_rows(path, Task))
    tasks = [task for task in stored if task.split == TRAIN_SPLIT]
    for family in recipe.families or ():
        require_known(f"{key}.families", "family of train tasks", family, {task.family for task in tasks})
    return {task.task_id: task for task in tasks if task.family in (recipe.families or (task.family,))}


def exported_rows(path: Path, tasks: Mapping[str, Task]) -> Iterator[dict[str, Any]]:
    try:
        yield from (row for row in read_jsonl(path) if row["task_id"] in tasks)
    except (OSError, KeyError, TypeError, InputError) as error:
        raise InputError(f"{path} cannot be read ({error}). Delete it and run the workflow again.") from None


def run_command(
    key: str,
    command: Sequence[str],
    examples: Sequence[Example],
    *,
    base: Path,
    renderer: Renderer,
    workspace: TrainingFolder,
    seed: int,
    lease: Lease,
) -> None:
    """Leaves a complete model folder in the workspace's output."""
    data = workspace.scratch / "data.jsonl"
    write_jsonl(
        data, (each.row | {name: ids.tolist() for name, ids in each.ids.items()} for each in examples)
    )
    values = {
        "model": _with_template(base, renderer, workspace.scratch / "model"),
        "data": data,
        "output": workspace.output,
        "checkpoints": workspace.checkpoints,
        "seed": seed,
        "gpus": len(lease.devices),
    }
    # One pass over each word: a value is never split, and never searched for placeholders itself.
    words = [PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in command]
    say(f"{key}: running {shlex.join(words)}")
    try:
        status = subprocess.run(
            words, stdin=subprocess.DEVNULL, pass_fds=(workspace.lock, lease.descriptor), check=False
        ).returncode
    except OSError as error:
        raise InputError(f"{key}.command: '{words[0]}' cannot be started: {error.strerror}.") from None
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise InfrastructureError(
            f"{key}.command {ending}. Its checkpoints in {workspace.checkpoints} are kept."
        )
    _complete_output(key, base, renderer, workspace)


def _with_template(base: Path, renderer: Renderer, view: Path) -> Path:
    """The base model under the chat template that it was sampled with, without a copy of its weights."""
    view.mkdir()
    add_tokenizer(view, renderer)
    for file in base.iterdir():
        if not (view / file.name).exists() and file.name != ADAPTERS_FOLDER:
            (view / file.name).symlink_to(file.resolve())
    return view


def _complete_output(key: str, base: Path, renderer: Renderer, workspace: TrainingFolder) -> None:
    output = workspace.output
    if not ADAPTER.missing(file_names(output)):
        merge_adapter(base, output.rename(workspace.scratch / "adapter"), output)
    output.mkdir(exist_ok=True)
    add_tokenizer(output, renderer)
    if missing := MODEL.missing(file_names(output)):
        raise InputError(
            f"{key}.command succeeded, but {{output}} holds no {missing}. It must save there a model or a "
            "LoRA adapter, as `save_pretrained` does."
        )
    prepare_for_engines(output, renderer)
