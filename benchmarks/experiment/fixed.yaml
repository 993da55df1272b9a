# The second run. run.py derives the third, adaptive.yaml, from this file.
output: fixed
cache: cache
seed: 100
data:
  - {split: train, path: rollouts.json, databases: databases, sample: 500}
  - {split: dev, path: held_out.json, databases: databases}
schema_text: {style: compact, values: 0, descriptions: false}
grading: {rule: spider, timeout_s: 30}

models:
  warm: {engine: transformers, model: warm_start/models/round0/planner, chat_template: chat.jinja}
stages:
  - {name: planner, model: warm, prompt: planner.jinja, k: 8, temperature: 0.7, top_p: 0.9, max_tokens: 160}
pairs:
  - {name: planner-indep, stage: planner, signal: reward}

rounds: 2
train:
  planner:
    method: orpo
    data: planner-indep
    beta: 0.5
    learning_rate: 1.0e-4
    batch_size: 1
    accumulation: 4
    checkpoint_steps: 10
    trl: {warmup_steps: 3}
evaluation: {sampled: false}
