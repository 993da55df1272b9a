# rollmill: sample a tree of rollouts, grade it by execution, and turn it into training data.

from snakemake.utils import min_version

from rollmill.dag import handlers
from rollmill.dag.startup import start

min_version("9.27")

dag = start(config, workflow)
layout = dag.layout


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
        dag.gold_sft_files(),
        dag.prediction_files(),
        layout.report,


onstart:
    handlers.on_start(dag, workflow)


onsuccess:
    handlers.on_success(dag, workflow)


onerror:
    handlers.on_error(dag, workflow)
