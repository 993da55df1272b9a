from rollmill.dag.job import running
from rollmill.exports.credit import write_credit

with running(snakemake) as job:
    write_credit(job.shard)
