from rollmill.dag.job import running
from rollmill.rollout.generate import generate_stage

with running(snakemake) as job:
    generate_stage(job.shard, job.stage, job.threads)
