"""What the Snakefile and its scripts call. Snakemake's objects are passed in, never imported."""
