from rollmill.dag.job import running
from rollmill.exports.gold import write_gold_sft

with running(snakemake) as job:
    write_gold_sft(job.config)
