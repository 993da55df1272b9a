from rollmill.dag.job import running
from rollmill.report.predictions import write_predictions

with running(snakemake) as job:
    write_predictions(job.config, job.tree)
