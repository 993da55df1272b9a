# The demo: ten questions through a planner, a validator and a fixer, small enough for a laptop.
# Every key is described in docs/configuration.md.
output: results

data:
  - {split: train, path: demo/train.jsonl, databases: demo/databases}
  - {split: dev, path: demo/dev.jsonl, databases: demo/databases}

models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}

stages:
  - {name: planner, model: small, prompt: planner, k: 4, temperature: 0.8, top_p: 0.95, max_tokens: 96}
  - {name: validator, model: small, prompt: validator, output: critique, k: 2, temperature: 0.8, max_tokens: 48}
  - {name: fixer, model: small, prompt: fixer, k: 2, temperature: 0.8, top_p: 0.95, max_tokens: 64}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
  - {name: planner-collab, stage: planner, signal: value}
  - {name: validator-collab, stage: validator, signal: value}
  - {name: fixer, stage: fixer, signal: reward}
