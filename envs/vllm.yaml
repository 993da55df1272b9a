# vLLM pins its own torch and CUDA libraries, so it is best kept apart from rollmill's environment:
#     conda env create --file envs/vllm.yaml --prefix ./vllm-env
# Then give each `vllm` model the key `command: vllm-env/bin/vllm serve`.
name: rollmill-vllm
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - pip:
      - vllm>=0.32,<0.36
