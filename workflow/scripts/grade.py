from rollmill.dag.job import running
from rollmill.rollout.grade import grade_stage

with running(snakemake) as job:
    grade_stage(job.shard, job.stage, job.threads)
