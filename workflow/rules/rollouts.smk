# The tree grows stage by stage. Grading sits between stages, as later prompts hold earlier results.


if dag.config.fuse:

    # Named as the rule that it stands for, so that a profile gives it the same resources.
    rule generate:
        input:
            layout.tasks,
            lambda wildcards: [dag.model(wildcards.tree, stage.name) for stage in dag.config.stages],
        output:
            dag.stage_tables("{tree}", "{shard}"),
        log:
            layout.attempt_log("generate", "{tree}", "{shard}"),
        conda:
            dag.conda(*(stage.name for stage in dag.config.stages))
        threads: lambda wildcards: dag.fused_threads(on_cluster=workflow.non_local_exec)
        resources:
            gpu=lambda wildcards: dag.fused_gpus(wildcards.tree),
        params:
            settings=lambda wildcards: dag.triggers.grow(wildcards.tree),
            context=lambda wildcards: [
                dag.context_mark(wildcards.tree, stage.name, wildcards.shard) for stage in dag.config.stages
            ],
        script:
            "../scripts/grow.py"

else:

    rule render:
        input:
            layout.tasks,
            lambda wildcards: dag.model(wildcards.tree, wildcards.stage),
            lambda wildcards: dag.tables_to_render(wildcards.tree, wildcards.stage, wildcards.shard),
        output:
            layout.stage_table("{tree}", "{stage}", "prompts", "{shard}"),
            layout.stage_table("{tree}", "{stage}", "nodes", "{shard}"),
        log:
            layout.attempt_log("render", "{tree}", "{stage}", "{shard}"),
        conda:
            dag.conda()
        params:
            settings=lambda wildcards: dag.triggers.render(wildcards.tree, wildcards.stage),
        script:
            "../scripts/render.py"

    rule generate:
        input:
            layout.tasks,
            lambda wildcards: dag.model(wildcards.tree, wildcards.stage),
            lambda wildcards: dag.tables_to_generate(wildcards.tree, wildcards.stage, wildcards.shard),
        output:
            layout.stage_table("{tree}", "{stage}", "samples", "{shard}"),
        log:
            layout.attempt_log("generate", "{tree}", "{stage}", "{shard}"),
        conda:
            lambda wildcards: dag.conda(wildcards.stage)
        threads: lambda wildcards: dag.generate_threads(wildcards.stage, on_cluster=workflow.non_local_exec)
        resources:
            gpu=lambda wildcards: dag.generate_gpus(wildcards.stage),
        params:
            settings=lambda wildcards: dag.triggers.generate(wildcards.tree, wildcards.stage),
            context=lambda wildcards: dag.context_mark(wildcards.tree, wildcards.stage, wildcards.shard),
        script:
            "../scripts/generate.py"

    rule grade:
        input:
            layout.tasks,
            lambda wildcards: dag.tables_to_grade(wildcards.tree, wildcards.stage, wildcards.shard),
        output:
            layout.stage_table("{tree}", "{stage}", "grades", "{shard}"),
        log:
            layout.attempt_log("grade", "{tree}", "{stage}", "{shard}"),
        conda:
            dag.conda()
        threads: lambda wildcards: dag.grade_threads(wildcards.stage)
        params:
            settings=lambda wildcards: dag.triggers.grade(wildcards.stage),
        script:
            "../scripts/grade.py"


rule credit:
    input:
        layout.tasks,
        lambda wildcards: dag.stage_tables(wildcards.tree, wildcards.shard),
    output:
        layout.tree_table("{tree}", "credit", "{shard}"),
        layout.tree_table("{tree}", "leaves", "{shard}"),
        layout.tree_table("{tree}", "standings", "{shard}"),
        layout.tree_table("{tree}", "scores", "{shard}"),
    log:
        layout.attempt_log("credit", "{tree}", "{shard}"),
    conda:
        dag.conda()
    script:
        "../scripts/credit.py"


rule trajectories:
    input:
        layout.tasks,
        lambda wildcards: dag.tree_tables(wildcards.tree),
    output:
        trajectories=layout.trajectories("{tree}"),
    log:
        layout.attempt_log("trajectories", "{tree}"),
    conda:
        dag.conda()
    script:
        "../scripts/trajectories.py"


rule rollouts:
    """Every tree, sampled and graded."""
    input:
        [layout.trajectories(tree.name) for tree in dag.plan.trees],
