# rollmill run --profile profiles/slurm
# Only generate and train jobs ask for GPUs: as many as the model's or the recipe's `gpus`.
executor: slurm
jobs: 32
retries: 2  # a pre-empted or timed-out job starts again and keeps its finished rows
rerun-incomplete: true
latency-wait: 60
slurm-status-command: squeue  # sacct never answers on a cluster without accounting
slurm-no-account: true  # if yours needs one, delete this line and set slurm_account below
slurm-keep-successful-logs: true

default-resources:
  # slurm_partition: cpu
  # slurm_account: my-project
  mem_mb: 8000
  runtime: 60
  tasks: 1

set-resources:
  generate:
    # slurm_partition: gpu
    mem_mb: 32000
    runtime: 240
  train:
    # slurm_partition: gpu
    mem_mb: 64000
    runtime: 480
