# Explanations, scored by a judge against weighted criteria. Run from this folder. See docs/environments.md.
environments:
  rubric: {class: rubric.py:Rubric}
data:
  - {split: train, path: questions.jsonl, environment: rubric}
models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  # This one only shows the steps on a CPU. For verdicts worth training on, name a strong model.
  judge: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}
stages:
  - {name: explainer, model: small, prompt: explain.jinja, environment: rubric, k: 2, max_tokens: 96}
pairs:
  - {name: explainer, stage: explainer}
