"""The environment variables by which the processes of one run tell each other who shows what."""

DISPLAY_IS_WANTED = "ROLLMILL_DISPLAY"  # from `rollmill run` to Snakemake
JOBS_ARE_WATCHED = "ROLLMILL_WATCHED"  # from Snakemake to its jobs, which then write only to their logs
