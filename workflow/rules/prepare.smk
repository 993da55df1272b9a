# Everything that comes before GPU time: tasks, their audit, their images, and model files.


rule prepare:
    """Reads and selects the tasks, checks their gold and writes their schema text."""
    input:
        [source.path for source in dag.config.data],
        dag.fetched_images(),
        dag.memory_marker(),
    output:
        tasks=layout.tasks,
        questions=layout.questions,
    log:
        layout.attempt_log("prepare"),
    localrule: dag.needs_network_to_prepare
    conda:
        dag.conda()
    threads: 8
    params:
        settings=lambda wildcards: dag.triggers.prepare(),
    script:
        "../scripts/prepare.py"


rule fetch_images:
    """Downloads and unpacks the tasks' images, on the submitting machine."""
    input:
        dag.memory_marker(),
    output:
        folders=layout.fetched_images,
    log:
        layout.attempt_log("fetch_images"),
    localrule: True
    conda:
        dag.conda()
    params:
        settings=lambda wildcards: dag.triggers.fetch_images(),
    script:
        "../scripts/fetch_images.py"


rule fetch_model:
    """Runs on the submitting machine, since compute nodes may have no network."""
    input:
        dag.memory_marker(),
    output:
        description=layout.fetched_model("{model}"),
    log:
        layout.attempt_log("fetch_model", "{model}"),
    localrule: True
    conda:
        dag.conda()
    params:
        settings=lambda wildcards: dag.triggers.fetch_model(wildcards.model),
    script:
        "../scripts/fetch_model.py"
