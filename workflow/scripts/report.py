from rollmill.dag.job import running
from rollmill.report.catalog import write_catalog
from rollmill.report.page import write_report
from rollmill.report.summary import write_summary

with running(snakemake) as job:
    write_catalog(job.config, job.threads, tasks=job.input["tasks"], output=job.output["catalog"])
    write_summary(job.config)
    write_report(job.config, output=job.output["page"])
