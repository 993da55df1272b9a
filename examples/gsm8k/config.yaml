# Run from this folder, with GSM8K's train.jsonl and test.jsonl in gsm8k/. See docs/environments.md.
environments:
  maths: {class: maths.py:Maths, mark: "####"}

data:
  - {split: train, path: gsm8k/train.jsonl, environment: maths, limit: 16}
  - {split: test, path: gsm8k/test.jsonl, environment: maths, limit: 4}

models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}

stages:
  - {name: solver, model: small, prompt: solve.jinja, environment: maths, k: 4, max_tokens: 160}

pairs:
  - {name: solver, stage: solver}
