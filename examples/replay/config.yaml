# Run from the top of the checkout. It needs no model and no network. See docs/engines.md.
output: results/replay

data:
  - {split: train, path: demo/train.jsonl, databases: demo/databases, limit: 4}

models:
  old: {engine: replay, path: examples/replay/replies.jsonl}

stages:
  - {name: planner, model: old, prompt: planner, k: 4}

pairs:
  - {name: planner, stage: planner}

exports: {sft: [planner]}
