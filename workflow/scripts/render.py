from rollmill.dag.job import running
from rollmill.rollout.render import render_stage

with running(snakemake) as job:
    render_stage(job.shard, job.stage)
