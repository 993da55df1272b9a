"""Runs a configuration on a few of its tasks, in this process. Their rows go into the full run's cache."""

from rollmill.core.config import Config
from rollmill.core.errors import InputError, suggest
from rollmill.core.plan import Plan, RolloutSet
from rollmill.engines.fetching import write_model_files
from rollmill.environments.loader import models_in_use
from rollmill.rollout.dry_run import dry_run, files_at_hand
from rollmill.rollout.generate import generate
from rollmill.rollout.grade import grade
from rollmill.rollout.prepare import fetch_images, questions_of, write_tasks
from rollmill.rollout.shard import Shard
from rollmill.rollout.tree import TaskTree
from rollmill.store.layout import Layout


def narrowed(config: Config, tasks: int) -> Config:
    """The untrained models on at most so many tasks of each file, all of which the full run takes too."""
    return config.model_copy(
        update={
            "data": [
                each.model_copy(update={"sample": min(each.sample or tasks, tasks)}) for each in config.data
            ],
            "stages": [stage.model_copy(update={"max_k": None}) for stage in config.stages],
            "cache": config.cache_folder,
            "output": Layout(config.output).preview,
        }
        | {"shards": 1, "fuse": False, "pairs": ()}
        | {"rounds": 1, "warm_start": {}, "train": {}, "arms": {}, "budget": None}
    )


def first_tree(config: Config, split: str) -> RolloutSet:
    if split not in config.splits:
        raise InputError(f"There is no split named '{split}'. {suggest(split, config.splits)}")
    return next(tree for tree in Plan(config).trees if tree.split == split)


def try_out(full: Config, tasks: int, split: str, threads: int) -> list[TaskTree]:
    config = narrowed(full, tasks)
    shard = Shard(config, first_tree(config, split), 0)
    if any(stage.environment == "bash" for stage in config.stages):
        fetch_images(config, questions_of(config))
    write_tasks(config, threads)
    if not shard.tasks():
        raise InputError(f"No task of '{split}' can run. The audit above says why.")
    _share_accounts(Layout(full.output), shard.layout)
    for name in models_in_use(config):
        write_model_files(config, name)
    for stage in config.stages:
        generate(shard, [stage.name], threads)
        grade(shard, [stage.name], threads)
    return dry_run(config, shard.tree, list(shard.tasks().values()), files_at_hand(config))


def _share_accounts(full: Layout, preview: Layout) -> None:
    """So that a preview counts towards `max_cost`."""
    full.spending.mkdir(parents=True, exist_ok=True)
    if not preview.spending.is_symlink():
        preview.spending.symlink_to(f"../{full.spending.name}")
