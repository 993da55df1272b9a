# What came out: one database of every table, the headline figures, and a page to read.


rule report:
    input:
        layout.questions,
        [dag.tree_tables(tree.name) for tree in dag.plan.trees],
        [dag.pair_tables(tree.name) for tree in dag.plan.train_trees],
        tasks=layout.tasks,
    output:
        layout.summary,
        catalog=layout.catalog,
        page=report(layout.report, category="Results"),
    log:
        layout.attempt_log("report"),
    conda:
        dag.conda()
    threads: 4
    params:
        settings=dag.triggers.report(),
    script:
        "../scripts/report.py"
