# Three families in one run: SQL in one turn, SQL with exploring turns, and bug fixes in a sandbox.
# Its paths start at the checkout, or at a folder made by `rollmill init --example agents`.
output: results/agents

data:
  - {split: train, path: demo/train.jsonl, databases: demo/databases, family: sql-direct, limit: 3}
  - {split: train, path: examples/agents/questions.jsonl, databases: demo/databases, family: sql-explore}
  - {split: train, path: examples/agents/tasks.jsonl}  # its rows name the family bugfix

models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}

stages:
  - {name: planner, model: small, prompt: planner, families: [sql-direct], k: 2, max_tokens: 96}
  - {name: explorer, model: small, prompt: sql-agent, families: [sql-explore], k: 2, max_turns: 3, max_tokens: 96}
  - {name: agent, model: small, prompt: bash-agent, environment: bash, k: 2, max_turns: 3, max_tokens: 96}

grading: {timeout_s: 3}  # the tests of `bisection` never end until it is fixed, and get ten times this
sandbox: {command_timeout_s: 15, max_output_bytes: 1000}

exports:
  groups: [planner, explorer, agent]
