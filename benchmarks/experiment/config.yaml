# run.py writes the files named here into its working folder.
seed: 100
data:
  - {split: train, path: warm_start.json, databases: databases, family: warm_start, sample: 400}
  - {split: train, path: rollouts.json, databases: databases, family: rollouts, sample: 200}
  - {split: dev, path: held_out.json, databases: databases, family: held_out, sample: 200}
schema_text: {style: compact, values: 0, descriptions: false}
grading: {rule: spider, timeout_s: 30}

models:
  # The bare format saves the model's default system prompt, a fifth of every prompt's tokens.
  smol: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct, chat_format: qwen}
stages:
  - name: planner
    model: smol
    prompt: planner.jinja
    families: [rollouts, held_out]  # warm-start questions are never sampled
    k: 4
    temperature: 0.7
    top_p: 0.9
    max_tokens: 80
pairs:
  - {name: planner-indep, stage: planner, signal: reward}

rounds: 2
warm_start:
  planner:
    method: sft
    families: [warm_start]
    learning_rate: 5.0e-4
    batch_size: 2
    accumulation: 2
    checkpoint_steps: 10
    trl: {warmup_steps: 5}
train:
  planner:
    method: orpo
    data: planner-indep
    completion_only: true
    beta: 0.5
    learning_rate: 1.0e-4
    batch_size: 1
    accumulation: 4
    checkpoint_steps: 10
    trl: {warmup_steps: 3}
evaluation: {sampled: false}
