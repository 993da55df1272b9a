from rollmill.dag.job import running
from rollmill.rollout.generate import grow_stages

with running(snakemake) as job:
    grow_stages(job.shard, job.threads)
