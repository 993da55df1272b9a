# Arithmetic questions, scored by the class in maths.py. Run from this folder. See docs/environments.md.
environments:
  maths: {class: maths.py:Maths}
data:
  - {split: train, path: sums.jsonl, environment: maths}
models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
stages:
  - {name: solver, model: small, prompt: solve.jinja, environment: maths, k: 4, max_tokens: 48}
pairs:
  - {name: solver, stage: solver}
