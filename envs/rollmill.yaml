# Python and the programs that rollmill calls, for a machine where you cannot install them:
#     conda env create --file envs/rollmill.yaml
# Then activate it, and install rollmill from its clone with pip.
name: rollmill
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - bubblewrap  # the sandbox of bash agents
  - git
  - graphviz  # draws the output of --dag
