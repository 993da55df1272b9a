# rollmill: sample a tree of rollouts, grade it by execution, and turn it into training data.

from snakemake.utils import min_version

from rollmill.dag.cluster import group_small_jobs
from rollmill.dag.handlers import Handlers
from rollmill.dag.startup import start

min_version("9.27")

dag = start(config, workflow)
layout, handlers = dag.layout, Handlers(dag, workflow)


wildcard_constraints:
    **dag.wildcard_patterns,


include: "workflow/rules/prepare.smk"
include: "workflow/rules/rollouts.smk"
include: "workflow/rules/signals.smk"
include: "workflow/rules/training.smk"
include: "workflow/rules/report.smk"


rule all:
    """Everything: rollouts, pairs, exports, training and the report."""
    default_target: True
    input:
        rules.rollouts.input,
        rules.pairs.input,
        dag.rl_prompt_files(),
        dag.prediction_files(),
        layout.report,


group_small_jobs(dag, workflow)


onstart:
    handlers.on_start()


onsuccess:
    handlers.on_success()


onerror:
    handlers.on_error()
