from rollmill.dag.job import running
from rollmill.rollout.generate import generate

with running(snakemake) as job:
    generate(job.shard, job.stages, job.threads, may_load=not job.is_off_gpus)
