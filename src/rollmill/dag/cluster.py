"""Spares the queue: small jobs go together, a hopeless one is not retried, a cached one takes no GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

from rollmill.core.config.references import ancestors
from rollmill.core.errors import MANY_FAULTS, RollmillError, require_private
from rollmill.core.progress import JobState, say
from rollmill.dag.files import Dag
from rollmill.dag.watch import members_of, name_of
from rollmill.store.runs import read_state

SMALL = "small"
_PLACEMENT = (
    *("slurm_partition", "slurm_account", "slurm_extra", "constraint", "qos"),
    *("gres", "gpu_model", "cpus_per_gpu", "cpus_per_task"),
)


def group_small_jobs(dag: Dag, workflow: Any) -> None:
    """Groups end at each generate job, since a group cannot wait for one midway.

    A profile has to ask, by naming the group `small`: Snakemake refuses a group whose rules have
    different partitions, as those of an existing profile may.
    """

    @cache
    def depth(stage: str) -> int:
        earlier = ancestors(dag.config, dag.config.stage(stage))
        return 1 + max((depth(each.name) for each in earlier), default=0)

    def after(job: Any, stages: int) -> str:
        return f"{SMALL}-{job.tree.replace('/', '-')}-{job.shard}-{stages}"

    def if_asked(group: Callable[[Any], str]) -> Callable[[Any], str | None]:
        # Snakemake has these settings only once it has read the Snakefile.
        return lambda job: group(job) if SMALL in workflow.group_settings.group_components else None

    last = max(depth(stage.name) for stage in dag.config.stages)
    groups: dict[str, Callable[[Any], str]] = {
        "grade": lambda job: after(job, last if dag.is_fused else depth(job.stage)),
        "credit": lambda job: after(job, last),
        "choose_pairs": lambda job: after(job, last),
    }
    for rule in workflow.rules:
        if rule.name in groups:
            rule.group = if_asked(groups[rule.name])


def retry_only_what_may_pass(dag: Dag, workflow: Any) -> None:
    """Snakemake's `retries` holds for a whole rule, and its `--keep-going` for a run, whatever the fault."""
    require_private("snakemake", workflow.scheduler, "_handle_error", "keepgoing")
    handle_error, keeps_going = workflow.scheduler._handle_error, workflow.scheduler.keepgoing
    endings: list[JobState | None] = []  # of the jobs that have failed for good

    def handle(job: Any, **options: Any) -> None:
        members = members_of(job)
        retries = {each.rule: each.rule.restart_times for each in members}
        states = {name: read_state(dag.layout, name) for name in map(name_of, members)}
        failed = {name: state for name, state in states.items() if state and state.failure}
        attempt = job.attempt
        if any(state.is_permanent for state in failed.values()):
            for rule in retries:
                rule.restart_times = 0
        handle_error(job, **options)
        for rule, count in retries.items():
            rule.restart_times = count
        if job.attempt > attempt:
            causes = [f"{name} failed: {state.failure}" for name, state in failed.items()]
            cause = causes[0] if causes else f"{next(iter(states))} ended without giving a cause."
            say(f"Trying again ({job.attempt} of {job.restart_times + 1}). {cause}")
        else:
            endings.extend(failed.values() or [None])
            workflow.scheduler.keepgoing = keeps_going or _spares_other_tasks(endings)

    workflow.scheduler._handle_error = handle


def _spares_other_tasks(endings: list[JobState | None]) -> bool:
    widespread = sum(len(each.faults) for each in endings if each and each.failed_for == "most tasks")
    return widespread < MANY_FAULTS and all(each and each.failed_for for each in endings)


def keep_cached_jobs_off_gpus(dag: Dag, workflow: Any, executor: Any) -> None:
    """Such a job goes where `grade` goes. That can be known only once the stage above is graded."""
    run_jobs, format_job_exec = executor.run_jobs, executor.format_job_exec
    moved: set[tuple[Any, int]] = set()  # by attempt, as a retry asks for its GPU again

    def run(jobs: list[Any]) -> None:
        for job in jobs:
            if (
                not job.is_group()
                and job.rule.name == "generate"
                and job.attempt == 1
                and _is_cached(dag, job)
            ):
                on_cpu = workflow.get_rule("grade").expand_resources(job.wildcards_dict, job.input, 1)
                asked = dict(job.resources.items())
                placement = {key: on_cpu.get(key) or "" for key in _PLACEMENT if key in asked}
                require_private("snakemake", job, "_resources")
                job._resources = type(job.resources)(fromdict=asked | placement | {"gpu": 0})
                moved.add((job, job.attempt))
                say(f"{name_of(job)} has all its rows in the cache, so it asks for no GPU.")
        run_jobs(jobs)

    def command(job: Any) -> str:
        """On its node, Snakemake works out the resources again, and would ask `srun` for the GPU."""
        override = " --set-resources generate:gpu=0" if (job, job.attempt) in moved else ""
        return f"{format_job_exec(job)}{override}"

    executor.run_jobs, executor.format_job_exec = run, command


def _is_cached(dag: Dag, job: Any) -> bool:
    if dag.is_fused or not (job.resources.get("gpu") or job.resources.get("gres")):
        return False
    from rollmill.rollout.generate import needs_no_engine
    from rollmill.rollout.stored import Shard

    place = job.wildcards
    try:
        return needs_no_engine(Shard(dag.config, dag.plan.tree(place.tree), int(place.shard)), place.stage)
    except RollmillError:  # the job will meet the same fault, and report it
        return False
