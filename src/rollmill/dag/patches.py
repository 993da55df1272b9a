"""The only places where rollmill changes how Snakemake behaves, each for want of a setting.

They wrap methods that Snakemake and its executor plugins call on each other. Where a version lacks what one
needs, it is left out with a note, and the run goes on as Snakemake itself would run it.
"""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from rollmill.core.errors import MANY_FAULTS, RollmillError
from rollmill.core.progress import JobState, say
from rollmill.dag import OFF_GPUS
from rollmill.dag.files import Dag
from rollmill.dag.slurm import JobMemory
from rollmill.dag.watch import name_of
from rollmill.store.runs import read_state

LOOKS = 3  # while SLURM remembers a job. The plugin turns to `sacct` if its first pause allows fewer
_PLACEMENT = (
    *("slurm_partition", "slurm_account", "slurm_extra", "constraint", "qos"),
    *("gres", "gpu_model", "cpus_per_gpu", "cpus_per_task"),
)


def _has(*needs: tuple[object, Sequence[str]], otherwise: str) -> bool:
    if all(hasattr(owner, name) for owner, names in needs for name in names):
        return True
    say(f"Note: with this version of Snakemake or its SLURM plugin, {otherwise}.")
    return False


def retry_only_what_may_pass(
    dag: Dag, scheduler: Any, jobs: Sequence[Any], off_gpus: set[Any]
) -> list[JobState | None]:
    """Snakemake's `retries` holds for a whole rule, and its `--keep-going` for a run, whatever the fault.

    The list grows by the state of each job that fails for good, or by None if it gave no cause.
    A try among `off_gpus` is not counted as an attempt.
    """
    endings: list[JobState | None] = []
    if not _has(
        (scheduler, ["error_callback", "keepgoing"]),
        *((job, ["attempt", "restart_times"]) for job in jobs[:1]),
        otherwise="a faulty input is retried, and only --keep-going lets other jobs go on",
    ):
        return endings
    hand_over, keeps_going = scheduler.error_callback, scheduler.keepgoing

    def on_error(job: Any) -> None:
        try:
            names = [name_of(each) for each in (job if job.is_group() else [job])]
            states = {name: read_state(dag.layout, name) for name in names}
            failed = {name: state for name, state in states.items() if state and state.failure}
            last = job.restart_times + 1
            if any(state.is_permanent for state in failed.values()):
                job.attempt = last
            elif job in off_gpus:
                off_gpus.remove(job)
                job.attempt -= 1
                say(f"{names[0]} could not finish from the cache, so it asks for its GPUs.")
                dag.layout.job_state(names[0]).unlink(missing_ok=True)  # it has not failed, but waits
                return
            if job.attempt < last:
                causes = [f"{name} failed: {state.failure}" for name, state in failed.items()]
                cause = causes[0] if causes else f"{names[0]} ended without giving a cause."
                say(f"Trying again ({job.attempt + 1} of {last}). {cause}")
            else:
                endings.extend(failed.values() or [None])
                scheduler.keepgoing = keeps_going or _spares_other_tasks(endings)
        finally:
            hand_over(job)  # or the scheduler would wait for ever

    scheduler.error_callback = on_error
    return endings


def _spares_other_tasks(endings: list[JobState | None]) -> bool:
    widespread = sum(len(each.faults) for each in endings if each and each.failed_for == "most tasks")
    return widespread < MANY_FAULTS and all(each and each.failed_for for each in endings)


def slurm_executor(scheduler: Any) -> Any:
    """None if it is out of reach. Snakemake has no public way to ask for it."""
    executor = getattr(scheduler, "_executor", None)
    is_known = _has(
        (executor, ["run_uuid", "run_jobs", "format_job_exec"]),
        otherwise="the next run will not see jobs left in the queue, and cached jobs ask for GPUs",
    )
    return executor if is_known else None


def keep_up(executor: Any, settings: Any, memory: JobMemory) -> None:
    """Keeps the plugin from missing the end of a job.

    `squeue` forgets a job `MinJobAge` seconds after it ends, and the plugin then waits for it for ever. The
    plugin's pause between two looks grows to 180 s, and it has no setting for that.
    """
    if not _has(
        (executor, ["sleep", "next_seconds_between_status_checks"]),
        (settings, ["init_seconds_before_status_checks", "status_command"]),
        otherwise="the run may miss the end of a job where SLURM's MinJobAge is 180 s or less",
    ):
        return
    first_s = settings.init_seconds_before_status_checks
    if memory.has_accounting and (settings.status_command == "sacct" or memory.seconds < LOOKS * first_s):
        return
    longest_s = memory.seconds / LOOKS or math.inf
    # Without accounting, `sacct` never answers.
    settings.init_seconds_before_status_checks = min(first_s, memory.seconds // LOOKS)

    async def sleep() -> None:
        await asyncio.sleep(min(max(executor.next_seconds_between_status_checks, first_s), longest_s))

    executor.sleep = sleep


def keep_cached_jobs_off_gpus(dag: Dag, workflow: Any, executor: Any, off_gpus: set[Any]) -> None:
    """A generate job whose first samples are all cached is tried where `grade` goes, and joins `off_gpus`.

    Whether it needs more depends on grades, which are not to be made on the submitting machine. So it stops
    at a missing sample, and `retry_only_what_may_pass` sends it to its GPUs, with the grades that it made.
    A function for `gpu` in the rule could not do it, since the profile's partition overrides the rule's.
    """
    run_jobs, format_job_exec = executor.run_jobs, executor.format_job_exec
    grade_rule, submitted = workflow.get_rule("grade"), set[Any]()

    def run(jobs: list[Any]) -> None:
        for job in jobs:
            if job.is_group() or job.rule.name != "generate" or job in submitted:
                continue
            submitted.add(job)
            if _starts_cached(dag, job) and _has(
                (job, ["_resources", "attempt", "restart_times"]),
                (grade_rule, ["expand_resources"]),
                (workflow.scheduler, ["error_callback", "keepgoing"]),
                otherwise="cached jobs ask for GPUs",
            ):
                on_cpu = grade_rule.expand_resources(job.wildcards_dict, job.input, 1)
                asked = {key: value for key, value in job.resources.items() if key not in _PLACEMENT}
                # The plugin would pass an empty value on, as `--qos=''`, which overrides a site's default.
                placement = {key: value for key in _PLACEMENT if (value := on_cpu.get(key))}
                job._resources = type(job.resources)(fromdict=asked | placement | {"gpu": 0})
                off_gpus.add(job)
                say(f"{name_of(job)} finds its samples in the cache, so it asks for no GPU.")
        run_jobs(jobs)

    def command(job: Any) -> str:
        """On its node, Snakemake works out the resources again, and would ask `srun` for the GPU."""
        override = f" --set-resources generate:gpu=0 generate:{OFF_GPUS}=1" if job in off_gpus else ""
        return f"{format_job_exec(job)}{override}"

    executor.run_jobs, executor.format_job_exec = run, command


def _starts_cached(dag: Dag, job: Any) -> bool:
    if not (job.resources.get("gpu") or job.resources.get("gres")):
        return False
    from rollmill.rollout.generate import starts_cached
    from rollmill.rollout.shard import Shard

    place = job.wildcards_dict
    shard = Shard(dag.config, dag.plan.tree(place["tree"]), int(place["shard"]))
    try:
        return starts_cached(shard, dag.stages_of(place))
    except RollmillError:  # the job will meet the same fault, and report it
        return False
