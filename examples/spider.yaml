# Spider with Qwen-Coder on GPUs. Each generate job starts its own vLLM on one GPU.
# For a first try, add `sample: 200` to each entry of `data`.
output: results/spider
shards: 2

data:
  - {split: train, path: spider/train_spider.json, databases: spider/database}
  - {split: dev, path: spider/dev.json, databases: spider/database}

schema_text: {max_tokens: 4096}

models:
  coder:
    engine: vllm
    model: Qwen/Qwen2.5-Coder-7B-Instruct
    gpus: 1
    context_length: 8192
    command: vllm-env/bin/vllm serve  # docs/engines.md says how to make vllm-env

stages:
  - {name: planner, model: coder, prompt: planner, k: 4, temperature: 0.7, top_p: 0.9}
  - {name: validator, model: coder, prompt: validator, output: critique, k: 2, top_p: 0.9, max_tokens: 512}
  - {name: fixer, model: coder, prompt: fixer, k: 2, top_p: 0.9, max_tokens: 512}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
  - {name: planner-collab, stage: planner, signal: value}
  - {name: validator-collab, stage: validator, signal: value}
  - {name: fixer, stage: fixer, signal: reward}
