# The workflow with its trainers. Then, in the checkout: pip install -c constraints.txt ".[train]"
name: rollmill-train
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch>=2.13
      - peft>=0.22
      - trl>=1.20,<2
