"""Online RL from Python. The modules beside this one adapt it to verl and to Tinker."""

import functools
import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from rollmill.api import portable
from rollmill.core.config import Config, load_config, parse_config
from rollmill.core.config.references import check_online
from rollmill.core.errors import ConfigError
from rollmill.core.generation import ModelFiles
from rollmill.core.resources import usable_cores
from rollmill.dag.preflight import check_inputs
from rollmill.engines.fetching import fetch_model, fetch_template
from rollmill.rollout.prepare import questions_of, tasks_of
from rollmill.rollout.render import check_conversations
from rollmill.training.frozen import Weights
from rollmill.training.groups import PolicyGroups

Configuration = str | PathLike[str] | Mapping[str, Any] | Config


class Online(PolicyGroups):
    """Groups of `stage`, sampled from a trainer's policy. The other stages use their configured models.

    `config` is a file, or the same keys as a mapping. `signal` is `reward` or `value`, and by default the
    first unless the stage is a critique. It needs no earlier run.
    """

    def __init__(self, config: Configuration, stage: str, signal: str | None = None) -> None:
        checked = _parsed(config)
        check_online(checked, stage, signal)
        check_inputs(checked)
        check_conversations(checked, tasks := tasks_of(checked, questions_of(checked), usable_cores()))

        def of_model(name: str) -> ModelFiles:
            return fetch_model(checked.models[name], checked.cache_folder)

        def of_stage(name: str) -> ModelFiles:
            if name != stage:
                return of_model(checked.stage(name).model)
            model = checked.models[checked.stage(name).model]  # whose weights are the trainer's to load
            return ModelFiles(folder=fetch_template(model), fingerprint="")

        super().__init__(checked, stage, signal, tasks, Weights(of_stage, of_model), threads=usable_cores())
        if not self.task_ids:
            raise ConfigError(f"data: no task of the `train` split is trainable and reaches '{stage}'.")

    def write_for_verl(self, path: str | PathLike[str]) -> None:
        """The parquet file of tasks from which `rollmill.online.verl.AgentLoop` gets its rows."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = [
            {"data_source": task.family, "prompt": [{"role": "user", "content": task_id}], "task_id": task_id}
            for task_id, task in self._tasks.items()
        ]
        pq.write_table(pa.Table.from_pylist(rows), path)


def shared(config: str, stage: str, signal: str | None) -> Online:
    """One for each process, for trainers that send their workers only settings."""
    return _shared(os.getpid(), config, stage, signal)


@functools.cache
def _shared(process: int, config: str, stage: str, signal: str | None) -> Online:
    return Online(config, stage, signal)


def _parsed(config: Configuration) -> Config:
    return (
        parse_config(portable(config)) if isinstance(config, Config | Mapping) else load_config(Path(config))
    )
