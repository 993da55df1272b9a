from rollmill.dag.job import running
from rollmill.rollout.prepare import write_images

with running(snakemake) as job:
    write_images(job.config, output=job.output["folders"])
