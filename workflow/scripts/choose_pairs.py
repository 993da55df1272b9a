from rollmill.dag.job import running
from rollmill.exports.pairs import write_pairs

with running(snakemake) as job:
    write_pairs(job.shard)
