"""A run from its start to its end: from Snakemake's `config` to a checked `Dag`, and then its handlers."""

import csv
import gc
import io
import json
import logging
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.loading import DEFAULT_CONFIG, parse_config, parse_yaml, read_settings
from rollmill.core.config.references import advice, ancestors
from rollmill.core.errors import MANY_FAULTS, ConfigError, InfrastructureError, RollmillError, exit_on_error
from rollmill.core.ids import digest
from rollmill.core.plan import Plan
from rollmill.core.progress import say
from rollmill.dag import DISPLAY_IS_WANTED, PACKAGE, PARENT, patches, slurm
from rollmill.dag.files import Dag
from rollmill.dag.preflight import check_inputs, check_machine
from rollmill.dag.triggers import notice_missing_images, notice_raised_contexts
from rollmill.dag.watch import Hush, Watch, settle_last_run
from rollmill.engines.fetching import fetch_template
from rollmill.engines.sharing import fetch_for_planning
from rollmill.exports.card import write_card
from rollmill.exports.paths import MANIFEST
from rollmill.report.status import Status
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout

# As a target. On a node of a cluster, Snakemake names the job instead.
_STAGE_TABLE = re.compile(r"/stages/[^/]+/[^/]+/\d+\.parquet$")
_STAGE_JOB = re.compile(r"^\w*(generate|grade):.*\bstage=")


def start(settings: dict[str, Any], workflow: Any) -> Dag:
    """Completes `settings` in place, since Snakemake hands that very mapping to every script."""
    gc.freeze()  # or each collection would search all that Snakemake has imported
    _call_python_by_name()
    os.environ[PARENT] = str(os.getpid())
    with exit_on_error():
        _complete(settings, workflow)
        if any(map((_STAGE_TABLE if workflow.is_main_process else _STAGE_JOB).search, sys.argv)):
            settings["fuse"] = False  # a job for all stages would sample more than was asked for
        config = parse_config(settings)
        if workflow.is_main_process:  # each cluster job reads the Snakefile again
            check_inputs(config)
            for note in advice(config):
                say(f"Note: {note}")
            notice_raised_contexts(Plan(config))
            notice_missing_images(Layout(config.output))
            if not workflow.output_settings.dryrun:
                settle_last_run(Layout(config.output))
                fetch_for_planning(Plan(config))
        if _uses_conda(workflow):
            _lend_rollmill()
        return Dag(config)


def _complete(settings: dict[str, Any], workflow: Any) -> None:
    flags = dict(workflow.config_settings.config)
    if _overridden(settings, flags) == settings:  # they are not those of a workflow that uses us as a module
        # Inside a list or a mapping, Snakemake reads every value as a string, even `false`.
        for key, _, text in (entry.partition("=") for entry in workflow.config_settings.config_args):
            if isinstance(flags.get(key), dict | list):
                settings.update(_overridden(settings, {key: parse_yaml(text, f"--config {key}")}))
    # A `configfile:` directive would merge the demo into whatever `--configfile` names.
    if workflow.overwrite_configfiles or ("stages" in settings and settings.keys() - flags.keys()):
        return
    if DEFAULT_CONFIG.exists():
        settings.update(_overridden(read_settings(DEFAULT_CONFIG), settings))
    elif "stages" not in settings:
        raise ConfigError(
            f"There is no {DEFAULT_CONFIG} in {Path.cwd()}. Write one with `rollmill init`, "
            "or name yours with --configfile."
        )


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


def _uses_conda(workflow: Any) -> bool:
    return any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)


def _lend_rollmill() -> None:
    """Conda's environments hold rollmill's dependencies. Their post-deploy script finds the rest by this.

    So the jobs run the very code that planned them, however it was installed.
    """
    places = (PACKAGE.parent, distribution("rollmill").locate_file(""))
    os.environ["ROLLMILL_PATH"] = os.pathsep.join(dict.fromkeys(map(str, places)))


class Handlers:
    """What happens just before the first job and after the last. A dry run calls none of it."""

    def __init__(self, dag: Dag, workflow: Any, logger: logging.Logger) -> None:
        self._dag, self._workflow = dag, workflow
        is_quiet = os.environ.pop(DISPLAY_IS_WANTED, "") and not workflow.output_settings.dryrun
        self._hush = Hush(logger) if is_quiet else None
        self._watch: Watch | None = None
        self._slurm_name: str | None = None  # of all this run's jobs
        self._off_gpus: set[Any] = set()  # the generate jobs that are being tried without their GPUs

    def on_start(self) -> None:
        dag, workflow = self._dag, self._workflow
        if not workflow.is_main_process:
            return
        jobs = list(workflow.dag.needrun_jobs())
        with exit_on_error():
            check_machine(
                dag,
                sampling=[job.wildcards_dict for job in jobs if job.rule.name == "generate"],
                trains=any(job.rule.name == "train" for job in jobs),
                on_cluster=workflow.non_local_exec,
                in_conda=_uses_conda(workflow),
            )
            if workflow.non_local_exec and any(job.rule.name == "prepare" for job in jobs):
                _fetch_first_templates(dag.config)
            if workflow.non_local_exec and workflow.executor_plugin.name == "slurm":
                self._start_on_slurm(jobs)
            self._endings = patches.retry_only_what_may_pass(dag, workflow.scheduler, jobs, self._off_gpus)
            _remove_leftovers(dag)
            self._watch = Watch(dag, jobs, self._hush)
        _stop_on_hangup()

    def _start_on_slurm(self, jobs: list[Any]) -> None:
        dag, workflow = self._dag, self._workflow
        executor = patches.slurm_executor(workflow.scheduler)
        self._slurm_name = executor and executor.run_uuid
        _check_slurm(dag, self._slurm_name or "", jobs)
        if not executor:
            return
        patches.keep_cached_jobs_off_gpus(dag, workflow, executor, self._off_gpus)
        try:
            patches.keep_up(executor, workflow.executor_settings, slurm.job_memory())
        except InfrastructureError as error:
            say(
                f"Warning: MinJobAge was not read. If it is 180 s or less, the run may wait for ever. {error}"
            )

    def on_success(self) -> None:
        if self._watch and self._dag.layout.tables_with_faults():  # the targets end before `credit`
            self.on_error()
            raise SystemExit(1)
        if self._watch:
            self._watch.end("finished")
        if any(job.rule.name == "report" for job in self._workflow.dag.finished_jobs):
            from rollmill.report.terminal import print_summary

            print_summary(self._dag.config.output)

    def on_error(self) -> None:
        if not self._watch:
            return
        states = self._watch.end("failed")
        if not (self._endings and all(self._endings)):
            self._watch.show_withheld_errors()  # of a job that was killed, or that could not be submitted
        self._dag.layout.remove_tables_with_faults()
        status = Status(self._watch.run, states)
        for cause in status.causes():
            say(f"\nrollmill: {cause}")
        if any(
            each.failed_for == "most tasks" and len(each.faults) >= MANY_FAULTS for each in states.values()
        ):
            say("The run stopped early, as most tasks that a job tried had failed. Look for a common cause.")
        if faults := status.faults():
            _offer_to_drop(self._dag, faults)
        with suppress(InfrastructureError):
            for ending in slurm.endings(self._slurm_name) if self._slurm_name else ():
                say(f"rollmill: {ending}")
        say(
            f"The jobs' logs are in {self._dag.layout.logs}, and Snakemake's is in .snakemake/log. "
            "Finished rows are cached, so the same command resumes."
        )


def _fetch_first_templates(config: Config) -> None:
    """`prepare` reads them, on a node that may have no network."""
    for model in (config.models[stage.model] for stage in config.stages if not ancestors(config, stage)):
        if model.model and not model.chat_format:
            with suppress(RollmillError):  # the job will say what it lacks
                fetch_template(model)


def _offer_to_drop(dag: Dag, faults: dict[str, str]) -> None:
    path, rows = dag.layout.faulty_tasks(digest(*faults)[:8]), io.StringIO()
    writer = csv.writer(rows, lineterminator="\n")
    writer.writerow(["task_id", "drop", "cause"])
    writer.writerows([task, "faulty", " ".join(cause.split())[:1000]] for task, cause in faults.items())
    own = dag.config.audit.corrections
    way = (
        f"add its rows to {own}"
        if own
        else f"add `audit: {{corrections: {json.dumps(str(path))}}}` to the config"
    )
    with suppress(InfrastructureError):
        write_text(path, rows.getvalue())
        say(f"{path} lists these tasks. Mend the causes, or drop the tasks: {way}.")


def _check_slurm(dag: Dag, run: str, jobs: list[Any]) -> None:
    record = dag.layout.slurm_runs
    unsettled = record.read_text().split() if record.exists() else []
    asked = (slurm.request(job.rule.name, job.resources) for job in jobs if not job.is_local)
    requests = dict.fromkeys(filter(None, asked))
    try:
        slurm.refuse_orphans(unsettled)
        unsettled = []
        doubts = slurm.check_requests(requests, slurm.partitions())
    except InfrastructureError as error:  # a busy controller is no reason to give up
        doubts = [f"The profile and the queue were not checked. {error}"]
    for doubt in doubts:
        say(f"Warning: {doubt}")
    write_text(record, "\n".join([*unsettled, run]))


def _stop_on_hangup() -> None:
    """A lost terminal then acts as Ctrl-C, which cancels the jobs and unlocks. `nohup` still holds."""
    may_handle = threading.current_thread() is threading.main_thread()
    if may_handle and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _remove_leftovers(dag: Dag) -> None:
    """Removes results that the configuration no longer asks for and that could pass for current ones.

    All of these can be made again from the cache. A file that rollmill did not write is never touched.
    """
    _remove_old_exports(dag)
    write_card(dag.config)
    for tree in dag.plan.trees:
        for table in (*dag.tree_tables(tree.name, "0"), *dag.pair_tables(tree.name, "0")):
            for shard in table.parent.glob("*.parquet"):
                if shard.stem.isdigit() and int(shard.stem) >= dag.config.shards:
                    shard.unlink()


def _remove_old_exports(dag: Dag) -> None:
    """Above all those of a file that has since been held out."""
    current = {*dag.rl_prompt_files(), *dag.gold_sft_files()}
    current.update(path for tree in dag.plan.train_trees for path in dag.export_files(tree))
    if dag.layout.rl_validation not in current:  # no manifest lists it
        dag.layout.rl_validation.unlink(missing_ok=True)
    for manifest in dag.layout.export.glob(f"*/{MANIFEST}"):
        listed = []
        with suppress(ValueError, KeyError, TypeError):
            listed = [manifest.parent / name for name in json.loads(manifest.read_bytes())["files"]]
        for path in (*listed, manifest) if listed else ():
            if (
                path not in current
                and path.is_file()
                and path.resolve().is_relative_to(manifest.parent.resolve())
            ):
                path.unlink()
                say(f"Removed {path}, which this configuration does not export.")
