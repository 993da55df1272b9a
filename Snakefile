# rollmill: sample a tree of rollouts, grade it by execution, and turn it into training data.

from snakemake.logging import logger
from snakemake.utils import min_version

from rollmill.dag.handlers import Handlers, start

min_version("9.27")

dag = start(config, workflow)
layout, handlers = dag.layout, Handlers(dag, workflow, logger)


wildcard_constraints:
    **dag.wildcard_patterns,


include: "workflow/rules/prepare.smk"
include: "workflow/rules/rollouts.smk"
include: "workflow/rules/exports.smk"
include: "workflow/rules/training.smk"
include: "workflow/rules/report.smk"


rule all:
    """Everything: rollouts, pairs, exports, training and the report."""
    default_target: True
    input:
        rules.rollouts.input,
        rules.pairs.input,
        dag.rl_prompt_files(),
        layout.report,


onstart:
    handlers.on_start()


onsuccess:
    handlers.on_success()


onerror:
    handlers.on_error()
