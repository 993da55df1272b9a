from rollmill.dag.job import running
from rollmill.engines.fetching import fetch_model
from rollmill.store.atomic import write_json

with running(snakemake) as job:
    files = fetch_model(job.config.models[job.values["model"]], job.config.cache_folder)
    write_json(job.output, files)
