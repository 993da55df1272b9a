from rollmill.dag.job import running
from rollmill.exports.trees import write_credit

with running(snakemake) as job:
    write_credit(job.config, job.tree, trajectories=job.output["trajectories"])
