# Python for the workflow itself. Then, in the checkout: pip install -c constraints.txt ".[local]"
name: rollmill
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - graphviz  # draws the output of --dag
