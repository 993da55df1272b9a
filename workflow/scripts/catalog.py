from rollmill.dag.job import running
from rollmill.report.catalog import write_catalog

with running(snakemake) as job:
    write_catalog(job.config, job.threads, tasks=job.input["tasks"], output=job.output["catalog"])
