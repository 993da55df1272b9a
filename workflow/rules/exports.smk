# What is made of graded trees. Training data comes only from the train split's trainable tasks.

import re

paired = dag.plan.train_trees if dag.config.pairs else []

if paired:

    rule choose_pairs:
        """A train tree's credit, trajectories and pairs."""
        input:
            layout.tasks,
            lambda wildcards: dag.stage_tables(wildcards.tree),
        output:
            dag.credit_tables("{tree}"),
            dag.pair_tables("{tree}"),
            trajectories=layout.trajectories("{tree}"),
        log:
            layout.attempt_log("choose_pairs", "{tree}"),
        wildcard_constraints:
            tree="|".join(re.escape(tree.name) for tree in paired),
        conda:
            dag.conda()
        params:
            settings=dag.triggers.choose_pairs(),
        script:
            "../scripts/credit.py"


# The files of predictions differ from split to split, so each other tree has a rule of its own.
for tree in (each for each in dag.plan.trees if each not in paired):

    rule:
        name:
            dag.rule_name("credit", tree.name)
        input:
            layout.questions,
            layout.tasks,
            dag.stage_tables(tree.name),
        output:
            dag.credit_tables(tree.name),
            dag.prediction_files(tree),
            trajectories=layout.trajectories(tree.name),
        log:
            layout.attempt_log(dag.rule_name("credit", tree.name)),
        conda:
            dag.conda()
        params:
            tree=tree.name,
        script:
            "../scripts/credit.py"


# The files differ from round to round, so each round has a rule of its own.
for tree in dag.plan.train_trees:

    rule:
        name:
            dag.rule_name("export", tree.round.name)
        input:
            layout.tasks,
            dag.tree_tables(tree.name),
            dag.pair_tables(tree.name),
        output:
            dag.export_files(tree),
        log:
            layout.attempt_log(dag.rule_name("export", tree.round.name)),
        conda:
            dag.conda()
        params:
            tree=tree.name,
            settings=dag.triggers.export(),
        script:
            "../scripts/export.py"


rule pairs:
    """Every pair set, and the other exports of sampled rounds."""
    input:
        [dag.export_files(tree) for tree in dag.plan.train_trees],


if dag.rl_prompt_files():

    rule rl_prompts:
        """The first stage's prompts, and any gold replies to them. Needs no model and no GPU."""
        input:
            layout.tasks,
        output:
            dag.rl_prompt_files(),
            dag.gold_sft_files(),
        log:
            layout.attempt_log("rl_prompts"),
        conda:
            dag.conda()
        params:
            settings=dag.triggers.opening_prompts(),
        script:
            "../scripts/rl_prompts.py"

else:

    rule rl_prompts:
        input:
            lambda wildcards: dag.refuse_rl_prompts(),
