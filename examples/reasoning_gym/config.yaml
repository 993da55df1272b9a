# Run from this folder, after `pip install reasoning-gym` and `python gym.py 2 1 > train.jsonl`.
environments:
  gym: {class: gym.py:Gym}

data:
  - {split: train, path: train.jsonl, environment: gym}

models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}

stages:
  - {name: solver, model: small, prompt: ask.jinja, environment: gym, k: 4, max_tokens: 256}

pairs:
  - {name: solver, stage: solver}
