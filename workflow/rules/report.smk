# What came out: one database of every table, the headline figures, and a page to read.


rule catalog:
    input:
        layout.questions,
        [dag.tree_tables(tree.name) for tree in dag.plan.trees],
        [dag.pair_tables(tree.name) for tree in dag.plan.train_trees],
        tasks=layout.tasks,
    output:
        catalog=layout.catalog,
    log:
        layout.attempt_log("catalog"),
    conda:
        dag.conda()
    threads: 4
    params:
        settings=dag.triggers.catalog(),
    script:
        "../scripts/catalog.py"


rule report:
    input:
        layout.catalog,
    output:
        layout.summary,
        page=report(layout.report, category="Results"),
    log:
        layout.attempt_log("report"),
    conda:
        dag.conda()
    params:
        settings=dag.triggers.report(),
    script:
        "../scripts/report.py"


for tree in dag.plan.trees:
    if dag.prediction_files(tree):

        rule:
            name:
                dag.rule_name("predictions", tree.name)
            input:
                layout.questions,
                layout.tasks,
                dag.tree_tables(tree.name),
            output:
                dag.prediction_files(tree),
            log:
                layout.attempt_log(dag.rule_name("predictions", tree.name)),
            conda:
                dag.conda()
            params:
                tree=tree.name,
            script:
                "../scripts/predictions.py"
