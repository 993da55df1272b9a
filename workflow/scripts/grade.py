from rollmill.dag.job import running
from rollmill.rollout.grade import grade

with running(snakemake) as job:
    grade(job.shard, job.stages, job.threads)
