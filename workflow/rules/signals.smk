# Training data. All of it comes from the train split's trainable tasks.


if dag.config.pairs:

    rule choose_pairs:
        input:
            layout.tasks,
            lambda wildcards: dag.tree_tables(wildcards.tree, wildcards.shard),
        output:
            dag.pair_tables("{tree}", "{shard}"),
        log:
            layout.attempt_log("choose_pairs", "{tree}", "{shard}"),
        group:
            small
        conda:
            dag.conda()
        params:
            settings=dag.triggers.choose_pairs(),
        script:
            "../scripts/choose_pairs.py"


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
