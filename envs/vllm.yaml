# The vllm-env of docs/engines.md, for a machine whose own Python is too old or has no headers:
#     conda env create --file envs/vllm.yaml --prefix ./vllm-env
# Then give each `vllm` model the key `command: vllm-env/bin/vllm serve`.
name: rollmill-vllm
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - pip:
      - vllm>=0.32,<0.36
