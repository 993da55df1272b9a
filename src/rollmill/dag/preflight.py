"""Checks of the files and programs that a configuration names. None loads a model or uses the network."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors, frozen_stages, require_known
from rollmill.core.errors import ConfigError, suggest
from rollmill.dag.files import Dag
from rollmill.engines.availability import check_model, check_model_files
from rollmill.engines.fetching import template_at_hand
from rollmill.engines.gpus import SHARED_CAPACITY, visible_gpus
from rollmill.environments.base import Environment, defines, offers_tools
from rollmill.environments.loader import Environments, models_in_use
from rollmill.environments.reading import read_questions
from rollmill.exports.paths import check_exports, datasets
from rollmill.prompts.conversation import check_tool_calls
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.templates import check_templates
from rollmill.rollout.pair_filter import check_filters
from rollmill.store.legacy import note_served_models
from rollmill.training.settings import check_training, check_training_gpus

MAX_LEAVES_PER_TASK = 65_536


def check_machine(
    dag: Dag,
    *,
    sampling: Collection[Mapping[str, str]],
    trains: bool,
    on_cluster: bool,
    in_conda: bool = False,
) -> None:
    """Only what the jobs about to run need, so that a laptop can prepare or report on a GPU experiment."""
    config = dag.config
    stages = [stage for job in sampling for stage in dag.grown(job)]
    for name in dag.models_of(stages):
        if not (in_conda and config.models[name].engine == "transformers"):  # its environment brings torch
            check_model(f"models.{name}", config.models[name], on_cluster=on_cluster)
    if trains and not in_conda:
        for key, recipe in config.recipes.items():
            check_training(key, recipe)
        check_training_gpus(config, on_cluster=on_cluster)
    for name in () if on_cluster or in_conda else dict.fromkeys(stage.environment for stage in stages):
        dag.environments[name].check_machine()
    for job in () if on_cluster else sampling:
        _check_gpus(dag, job)


def _check_gpus(dag: Dag, job: Mapping[str, str]) -> None:
    models = [model for model in dag.held_models(job) if model.job_gpus]
    if len(models) > 1 and (needed := dag.generate_gpus(job)) > (seen := len(visible_gpus())):
        listed = ", ".join(f"{m.model} ({m.job_gpus} at {m.gpu_memory_share:g})" for m in models)
        way_out = "leave out `fuse` and `budget`"
        if asked := dag.environments.asked(dag.grown(job)):
            way_out = f"serve '{asked[0]}' on its own, with `engine: server`"
        elif not dag.is_fused:
            sets = dag.plan.asking_for_more(dag.plan.tree(job["tree"]), dag.stages_of(job))
            names = " and ".join(f"'{each.name}'" for each in sets if each.confidence)
            way_out = f"set `confidence: 0` on {names}, whose pairs may then be luck"
        raise ConfigError(
            f"models: one job of {job['tree']} would hold {listed}, which takes {needed} GPUs, and this "
            f"machine shows {seen}. Lower `gpu_memory_share` until the models on a GPU add up to at most "
            f"{SHARED_CAPACITY}, or load one model at a time: {way_out}."
        )


def check_inputs(config: Config) -> None:
    """What holds on any machine: paths, templates, families and the tree's size."""
    for position, source in enumerate(config.data):
        _require_path(f"data[{position}].path", source.path)
        if isinstance(source.databases, Path):
            _require_path(f"data[{position}].databases", source.databases)
        _require_path(f"data[{position}].repos", source.repos)
    _require_path("audit.corrections", config.audit.corrections)
    for name in models_in_use(config):
        check_model_files(f"models.{name}", config.models[name])
    for key, folder in (("output", config.output), ("cache", config.cache_folder)):
        if folder.is_file():
            raise ConfigError(f"{key}: {folder} is a file. Name a folder.")
    if set("{}") & set(str(config.output)):
        raise ConfigError("output: Snakemake reads braces as wildcards. Name a folder without them.")
    note_served_models(config)  # every command comes by here before it fetches a model or starts a job
    check_exports(config)
    check_filters(config)
    with Environments.of(config) as environments:
        check_templates(
            config, {stage.environment: environments[stage.environment].inputs for stage in config.stages}
        )
        _check_solutions(config, environments)
        _check_tools(config, environments)
        _check_models_beside_trainers(config, environments)
        _check_families(config, environments)
    _check_tree_size(config)


def _require_path(key: str, path: Path | None) -> None:
    if path is None or path.exists():
        return
    if (archive := path.with_name(f"{path.name}.zip")).is_file():
        raise ConfigError(f"{key}: {path} does not exist. Unzip {archive}.")
    neighbours = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
    guess = suggest(path.name, neighbours)
    fix = guess if guess.startswith("Did you mean") else f"Relative paths start at {Path.cwd()}."
    raise ConfigError(f"{key}: {path} does not exist. {fix}")


def _check_tools(config: Config, environments: Environments) -> None:
    """Of a chat template that is not here yet, the first generate job says the same."""
    for position, stage in enumerate(config.stages):
        model, environment = config.models[stage.model], environments[stage.environment]
        if stage.tools and not offers_tools(environment, stage):
            raise ConfigError(
                f"stages[{position}].tools: {type(environment).__name__} has no `tools(self, task)`."
            )
        own = [each for each in config.stages if each.environment == stage.environment]
        if _has_tools_and_steps(environment) and not any(each.max_turns for each in own):
            raise ConfigError(
                f"stages[{position}].max_turns: {type(environment).__name__} has tools and a session, which "
                "a stage of one turn never uses. Set it to 10 or so, or to 1 to score a lone reply."
            )
        has_tools = offers_tools(environment, stage) and defines(environment, "tools")
        if (has_tools or model.chat_template_kwargs) and (folder := template_at_hand(model)):
            renderer = Renderer(model, folder)  # which refuses an argument that the template does not read
            if has_tools:
                check_tool_calls(f"models.{stage.model}", renderer)


def _has_tools_and_steps(environment: Environment) -> bool:
    if not ((code := environment.setup.code) and environment.tools_by_default):
        return False
    return defines(environment, "session") and code.mentions("tools") and code.mentions("step")


def _check_models_beside_trainers(config: Config, environments: Environments) -> None:
    for key, recipe in config.recipes.items():
        stage, names = config.stage(key.rpartition(".")[2]), list[str]()
        if recipe.is_online:
            below = frozen_stages(config, stage, recipe.signal)[1]
            used = [*(each.model for each in below), *environments.asked([stage, *below])]
            names = [name for name in used if config.models[name].job_gpus > 1]
        elif recipe.method == "grpo":  # a reward function loads no weights
            names = [
                n for n in environments.asked([stage], in_episodes=False) if config.models[n].loads_weights
            ]
        if names:
            raise ConfigError(
                f"{key}: GRPO's reward needs models.{names[0]}, which cannot share the trainer's GPU. "
                "Serve that model on its own, with `engine: server`."
            )


def _check_solutions(config: Config, environments: Environments) -> None:
    for dataset in datasets(config):
        if not defines(environment := environments[dataset.stage.environment], "solution"):
            raise ConfigError(
                f"Stage '{dataset.stage.name}' needs gold replies, and {type(environment).__name__} "
                "has none. Give it `solution(self, task)`, which returns a right reply."
            )


def _check_families(config: Config, environments: Environments) -> None:
    if any(stage.families for stage in config.stages):
        known = {task.family for task in read_questions(config.data, environments)}
        for position, stage in enumerate(config.stages):
            for family in stage.families or ():
                require_known(f"stages[{position}].families", "family", family, known)


def _check_tree_size(config: Config) -> None:
    for position, stage in enumerate(config.stages):
        nodes = math.prod(each.k for each in (*ancestors(config, stage), stage) if not each.paired_with)
        if nodes > MAX_LEAVES_PER_TASK:
            raise ConfigError(
                f"stages[{position}].k: each task would have {nodes:,} nodes at this stage, "
                f"and the limit is {MAX_LEAVES_PER_TASK:,}. Lower a k."
            )
