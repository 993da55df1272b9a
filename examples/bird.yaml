# BIRD with Qwen-Coder on GPUs. Each generate job starts its own vLLM on one GPU.
# For a first try, add `sample: 200` to each entry of `data` and set `shards: 1`. The full run reuses its rows.
shards: 4

data:
  - {split: train, path: bird/train/train.json, databases: bird/train/train_databases}
  - {split: dev, path: bird/dev/dev.json, databases: bird/dev/dev_databases}

schema_text: {max_tokens: 8192}

models:
  coder:
    engine: vllm
    model: Qwen/Qwen2.5-Coder-7B-Instruct
    gpus: 1
    context_length: 16384
    command: vllm-env/bin/vllm serve  # docs/engines.md says how to make vllm-env

stages:
  - {name: planner, model: coder, prompt: planner, k: 4, temperature: 0.7, top_p: 0.9}
  - {name: validator, model: coder, prompt: validator, output: critique, k: 2, top_p: 0.9, max_tokens: 512}
  - {name: fixer, model: coder, prompt: fixer, k: 2, max_k: 12, top_p: 0.9, max_tokens: 512}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
  - {name: planner-collab, stage: planner, signal: value}
  - {name: validator-collab, stage: validator, signal: value}
  - {name: fixer, stage: fixer, signal: reward}

# Each role is trained as a LoRA adapter, and round 1 evaluates all three on one copy of the model.
# docs/training.md says what memory that takes. To only make the pairs, delete the rest of this file.
rounds: 2
train:
  planner: &orpo {method: orpo, data: planner-collab, max_length: 8192, overlong: drop}
  validator: {<<: *orpo, data: validator-collab}
  fixer: {<<: *orpo, data: fixer}
