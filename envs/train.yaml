# rollmill.yaml with the tested trainers, which need no further download when rollmill is installed into it.
name: rollmill-train
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - bubblewrap
  - git
  - graphviz
  - pip:
      - peft==0.22.0
      - torch==2.13.0
      - transformers==5.27.1
      - trl==1.20.0
