from rollmill.dag.job import running
from rollmill.exports.write import write_rl_prompts

with running(snakemake) as job:
    write_rl_prompts(job.config)
