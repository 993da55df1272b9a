"""rollmill from Python: from a task file to tasks, and from a configuration to results."""

import json
import os
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollmill.cli.workflow import readable_config, snakemake_command, with_display
from rollmill.core.config import Config, load_config, parse_config
from rollmill.core.config.environments import BUILT_IN
from rollmill.core.errors import ConfigError, RollmillError
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.dag.preflight import check_inputs
from rollmill.environments.base import Environment
from rollmill.environments.loader import place_of
from rollmill.report.status import Status
from rollmill.store.layout import Layout
from rollmill.store.runs import read_run, read_states

if TYPE_CHECKING:
    from rollmill.report import Results

_RUN_KEYS = ("grading", "schema_text", "sandbox", "seed")


def read_tasks(
    path: str | PathLike[str],
    *,
    environment: str | Mapping[str, Any] | type[Environment] | Environment | None = None,
    split: str = TRAIN_SPLIT,
    **settings: Any,
) -> list[Task]:
    """The file's tasks that can run, audited and ready for `TaskRewarder`. Any others are reported.

    `environment` is a class, an instance, `"file.py:Class"`, an entry of `environments` or a built-in's name.
    `settings` are the keys of an entry in `data`, and `grading`, `schema_text`, `sandbox` and `seed`.
    """
    from rollmill.rollout.prepare import questions_of, tasks_of

    names, defined = [environment] if environment else list(BUILT_IN), {}
    if environment is not None and environment not in BUILT_IN:
        entry = dict(environment) if isinstance(environment, Mapping) else {"class": environment}
        kind = entry.get("class", "")
        name = (
            kind.rpartition(":")[2]
            if isinstance(kind, str)
            else getattr(kind, "__name__", type(kind).__name__)
        )
        names = ["".join(filter(str.isalnum, name)).lower() or "own"]
        names = [f"own-{names[0]}"] if names[0] in BUILT_IN else names
        defined = {names[0]: entry}
    source = {"split": split, "path": path, "environment": names[0] if environment else None}
    unused = {
        "engine": "transformers",
        "model": "unused",
    }  # a configuration needs one, and nothing is sampled
    config = parse_config(
        portable(
            {key: settings.pop(key) for key in _RUN_KEYS if key in settings}
            | {"data": [source | settings], "environments": defined, "models": {"none": unused}}
            | {"stages": [{"name": n, "model": "none", "prompt": "", "environment": n} for n in names]}
        )
    )
    tasks = tasks_of(config, questions_of(config), cached=False)
    if excluded := [task for task in tasks if task.excluded]:
        example = f"{excluded[0].task_id}: {excluded[0].excluded}"
        say(f"{path}: {len(excluded):,} of {len(tasks):,} tasks cannot run, such as {example}")
    return [task for task in tasks if not task.excluded]


def run(
    config: str | PathLike[str] | Mapping[str, Any] | Config,
    *,
    cores: int | None = None,
    arguments: Sequence[str] = (),
) -> "Results":
    """Runs the workflow, as `rollmill run` does, on a config file or on the same keys as a mapping.

    `arguments` go to Snakemake. In a mapping, an environment's `class` may be the class itself.
    """
    if not isinstance(config, Config | Mapping):
        return _run(load_config(Path(config)), readable_config(Path(config)), cores, arguments)
    settings = portable(config)
    checked, folder = parse_config(settings), Path(".snakemake/rollmill")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{digest(settings)}.json").unlink(missing_ok=True)  # where earlier releases left its secrets
    # Here a cluster's nodes see it. It may hold secrets, so it is private and lasts no longer than the run.
    with tempfile.NamedTemporaryFile("w", suffix=".json", dir=folder) as file:
        json.dump(settings, file)
        file.flush()
        return _run(checked, Path(file.name), cores, arguments)


def _run(checked: Config, file: Path, cores: int | None, arguments: Sequence[str]) -> "Results":
    from rollmill.report import Results

    check_inputs(checked)  # here, so that a mistake is raised as itself
    command = snakemake_command([*arguments, *(["--cores", str(cores)] if cores else [])], [file])
    last_lines = deque[str](maxlen=10)
    # Piped, since a notebook does not show what another process writes.
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=with_display(),
    ) as workflow:
        try:
            for line in workflow.stdout or ():
                say(line.rstrip("\n"))
                last_lines.append(line)
        except KeyboardInterrupt:  # a notebook interrupts only this process
            workflow.send_signal(signal.SIGINT)
            workflow.communicate()
            raise
    if workflow.returncode:
        record = read_run(layout := Layout(checked.output))
        causes = (
            Status(record, read_states(layout, record)).causes()
            if record and record.pid == workflow.pid
            else []
        )
        cause = "\n".join(causes) or "".join(last_lines)
        raise RollmillError(f"The run failed. {cause}")
    return Results(checked.output.absolute())


def portable(config: Mapping[str, Any] | Config) -> dict[str, Any]:
    """As a config file would hold them: paths as text, and classes pickled."""

    def as_text(value: object) -> str:
        if isinstance(value, PathLike):
            return str(os.fspath(value))
        if isinstance(value, Environment) or (isinstance(value, type) and issubclass(value, Environment)):
            return place_of(value)
        raise ConfigError(f"A configuration cannot hold {value!r:.60}.")

    given = config.model_dump(exclude_unset=True) if isinstance(config, Config) else dict(config)
    settings: dict[str, Any] = json.loads(json.dumps(given, default=as_text))
    return settings
