"""What happens just before the first job and after the last. A dry run calls none of it."""

from typing import Any

from rollmill.core.errors import exit_on_error
from rollmill.dag import failures
from rollmill.dag.files import Dag
from rollmill.dag.leftovers import remove_leftovers
from rollmill.dag.preflight import check_machine


def on_start(dag: Dag, workflow: Any) -> None:
    if not workflow.is_main_process:
        return
    jobs = list(workflow.dag.needrun_jobs())
    with exit_on_error():
        check_machine(
            dag.config,
            sampled={job.wildcards.stage for job in jobs if job.rule.name == "generate"},
            trains=any(job.rule.name == "train" for job in jobs),
            on_cluster=workflow.non_local_exec,
        )
    failures.forget(dag.layout)
    remove_leftovers(dag)


def on_success(dag: Dag, workflow: Any) -> None:
    if any(job.rule.name == "report" for job in workflow.dag.finished_jobs):
        from rollmill.report.terminal import print_summary

        print_summary(dag.config.output)


def on_error(dag: Dag) -> None:
    failures.show(dag.layout)
