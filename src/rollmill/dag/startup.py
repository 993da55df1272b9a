"""From Snakemake's `config` to a checked `Dag`."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from rollmill.core.config.loading import DEFAULT_CONFIG, parse_config, read_settings
from rollmill.core.config.references import advice
from rollmill.core.errors import ConfigError, exit_on_error
from rollmill.core.plan import Plan
from rollmill.core.progress import say
from rollmill.dag import conda
from rollmill.dag.contexts import notice_raised_contexts
from rollmill.dag.files import Dag
from rollmill.dag.preflight import check_inputs
from rollmill.dag.switches import PARENT
from rollmill.dag.watch import settle_last_run
from rollmill.engines.fetching import note_served_models
from rollmill.store.layout import Layout


def start(settings: dict[str, Any], workflow: Any) -> Dag:
    """Completes `settings` in place, since Snakemake hands that very mapping to every script."""
    _call_python_by_name()
    os.environ[PARENT] = str(os.getpid())
    with exit_on_error():
        # A `configfile:` directive would merge the demo into whatever `--configfile` names.
        if not workflow.overwrite_configfiles and "stages" not in settings:
            if not DEFAULT_CONFIG.exists():
                raise ConfigError(
                    f"There is no {DEFAULT_CONFIG} in {Path.cwd()}. Write one with `rollmill init`, "
                    "or name yours with --configfile."
                )
            settings.update(_overridden(read_settings(DEFAULT_CONFIG), settings))
        config = parse_config(settings)
        if workflow.is_main_process:  # each cluster job reads the Snakefile again
            check_inputs(config)
            for note in advice(config):
                say(f"Note: {note}")
            note_served_models(config)  # Snakemake deletes a job's old output before it runs
            notice_raised_contexts(Plan(config))
            if not workflow.output_settings.dryrun:
                settle_last_run(Layout(config.output))
        if conda.is_used(workflow):
            conda.lend_rollmill()
        return Dag(config)


def _call_python_by_name() -> None:
    """Snakemake hands `sys.executable` to a shell unquoted, which fails in a folder such as "My Projects"."""
    if re.search(r"[^\w/.,+@-]", sys.executable):
        python = Path(sys.executable)
        os.environ["PATH"] = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        sys.executable = python.name


def _overridden(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, change in changes.items():
        nested = isinstance(change, dict) and isinstance(base.get(key), dict)
        merged[key] = _overridden(base[key], change) if nested else change
    return merged
