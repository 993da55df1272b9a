"""The environment variables by which the processes of one run talk to each other."""

DISPLAY_IS_WANTED = "ROLLMILL_DISPLAY"  # from `rollmill run` to Snakemake
PARENT = "ROLLMILL_PARENT"  # the id of the Snakemake process, here or on a node, that starts the job
JOBS_ARE_WATCHED = "ROLLMILL_WATCHED"  # from Snakemake to its jobs, which then write only to their logs
