from rollmill.dag.job import running
from rollmill.exports.trajectories import write_trajectories

with running(snakemake) as job:
    write_trajectories(job.config, job.tree, output=job.output["trajectories"])
