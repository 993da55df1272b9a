from rollmill.dag.job import running
from rollmill.rollout.prepare import write_tasks

with running(snakemake) as job:
    write_tasks(job.config, job.threads, questions=job.output["questions"], output=job.output["tasks"])
