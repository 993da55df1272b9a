from rollmill.dag.job import running
from rollmill.engines.fetching import write_model_files

with running(snakemake) as job:
    write_model_files(job.config, job.model, output=job.output["description"])
