from rollmill.dag.job import running
from rollmill.training.job import train_stage

with running(snakemake) as job:
    train_stage(
        job.config,
        job.round,
        job.stage,
        threads=job.threads,
        tasks=job.input["tasks"],
        base=job.input["base"],
        rows=job.input["rows"],
        output=job.output["description"],
    )
