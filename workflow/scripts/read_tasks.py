from rollmill.dag.job import running
from rollmill.rollout.prepare import write_questions

with running(snakemake) as job:
    write_questions(job.config, output=job.output["questions"])
