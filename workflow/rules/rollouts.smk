# The tree grows and is graded. These two rules take one stage of a shard a job, or all if `dag.is_fused`.


rule generate:
    input:
        layout.tasks,
        dag.to_generate,
    output:
        dag.written("prompts", "nodes", "samples"),
    log:
        layout.attempt_log("generate", *dag.place()),
    conda:
        lambda wildcards: dag.conda(*dag.grown(wildcards))
    threads: lambda wildcards: dag.generate_threads(wildcards, on_cluster=workflow.non_local_exec)
    resources:
        gpu=lambda wildcards: dag.generate_gpus(wildcards),
    params:
        stages=lambda wildcards: dag.stages_of(wildcards),
        settings=lambda wildcards: dag.triggers.generate(wildcards.tree, dag.grown(wildcards)),
        context=lambda wildcards: dag.triggers.contexts(
            wildcards.tree, dag.stages_of(wildcards), wildcards.shard
        ),
    script:
        "../scripts/generate.py"


rule grade:
    input:
        layout.tasks,
        dag.to_grade,
    output:
        dag.written("grades"),
    log:
        layout.attempt_log("grade", *dag.place()),
    conda:
        dag.conda()
    threads: lambda wildcards: dag.grade_threads(wildcards)
    params:
        stages=lambda wildcards: dag.stages_of(wildcards),
        settings=lambda wildcards: dag.triggers.grade(dag.stages_of(wildcards)),
    script:
        "../scripts/grade.py"


rule rollouts:
    """Every tree, sampled and graded."""
    input:
        [layout.trajectories(tree.name) for tree in dag.plan.trees],
