from rollmill.dag.job import running
from rollmill.exports.write import write_exports

with running(snakemake) as job:
    write_exports(job.config, job.tree)
