# A round's weights depend on the round before it, through this rule's inputs.


rule train:
    input:
        tasks=layout.tasks,
        base=lambda wildcards: dag.training_base(wildcards.round, wildcards.stage),
        rows=lambda wildcards: dag.training_rows(wildcards.round, wildcards.stage),
        others=lambda wildcards: dag.training_others(wildcards.round, wildcards.stage),
    output:
        description=layout.trained_model("{round}", "{stage}"),
    log:
        layout.attempt_log("train", "{round}", "{stage}"),
    conda:
        dag.training_conda
    threads: 8
    resources:
        gpu=lambda wildcards: dag.training_gpus(wildcards.round, wildcards.stage),
    params:
        settings=lambda wildcards: dag.triggers.train(wildcards.round, wildcards.stage),
    script:
        "../scripts/train.py"
