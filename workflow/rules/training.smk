# A round's weights depend on the round before it, through this rule's inputs.


rule train:
    input:
        layout.tasks,
        lambda wildcards: dag.training_inputs(wildcards.round, wildcards.stage),
    output:
        layout.trained_model("{round}", "{stage}"),
    threads: 8
    resources:
        gpu=lambda wildcards: dag.training_gpus(wildcards.round, wildcards.stage),
    params:
        settings=lambda wildcards: dag.triggers.train(wildcards.round, wildcards.stage),
    script:
        "../scripts/train.py"
