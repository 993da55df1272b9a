# rollmill run --profile profiles/slurm
# Only generate and train jobs ask for GPUs: as many as the model's or the recipe's `gpus`.
executor: slurm
jobs: 32
retries: 2  # a pre-empted or timed-out job starts again and keeps its finished rows; a faulty input does not
rerun-incomplete: true
latency-wait: 60
slurm-status-command: squeue  # sacct never answers on a cluster without accounting
slurm-init-seconds-before-status-checks: 10  # most jobs are short; it asks less often while none ends
slurm-jobname-prefix: rollmill
slurm-keep-successful-logs: true

default-resources:
  # slurm_partition: cpu
  # slurm_account: my-project
  mem_mb: 8000
  runtime: 60
  tasks: 1
  tasks_per_gpu: 0  # else each GPU would bring a job's CPUs again
  nodes: 1  # a model's GPUs must share a node

set-resources:
  prepare:
    mem_mb: 16000  # for eight SQL workers. With less, a job runs fewer at once
  generate:
    # slurm_partition: gpu
    mem_mb: 32000
    runtime: 240
  train:
    # slurm_partition: gpu
    mem_mb: 64000
    runtime: 480
