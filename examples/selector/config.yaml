# Run from the top of the checkout. A small model chooses among stored replies. See docs/pipelines.md.
output: results/selector

data:
  - {split: train, path: demo/train.jsonl, databases: demo/databases, limit: 3}
  - {split: dev, path: demo/dev.jsonl, databases: demo/databases}

models:
  old: {engine: replay, path: examples/selector/replies.jsonl}
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}

stages:
  - {name: planner, model: old, prompt: planner, k: 4}
  - {name: selector, model: small, prompt: selector, output: choice, max_candidates: 3, temperature: 0, max_tokens: 16}

pairs:
  - {name: selector, stage: selector}

exports: {sft: [selector]}
