# Does the planner gain more from collaborative pairs than from independent ones? Both arms start from the
# same round 0 and train the fixer alike. They differ in one thing: a plan is judged by its own SQL, or by
# what the validator and the fixer made of it. The run's last line is the answer, over three seeds.
#     rollmill run --configfile examples/indep-vs-collab.yaml --cores 16 --resources gpu=4
output: results/indep-vs-collab
shards: 4
data:
  - {split: train, path: bird/train/train.json, databases: bird/train/train_databases, sample: 4000}
  - {split: dev, path: bird/dev/dev.json, databases: bird/dev/dev_databases}

models:
  coder:
    engine: vllm
    model: Qwen/Qwen2.5-Coder-1.5B-Instruct
    gpus: 1
    command: vllm-env/bin/vllm serve  # docs/engines.md says how to make vllm-env
stages:
  - {name: planner, model: coder, prompt: planner, k: 4, temperature: 0.7, top_p: 0.9}
  - {name: validator, model: coder, prompt: validator, output: critique, k: 2}
  - {name: fixer, model: coder, prompt: fixer, k: 2}
pairs:
  - {name: planner-indep, stage: planner, signal: reward}
  - {name: planner-collab, stage: planner, signal: value}
  - {name: fixer, stage: fixer, signal: reward}

# The instruct model needs no warm start. Each trained stage gets its own adapter, and the validator has none.
rounds: 2
train_seeds: [1, 2, 3]
train:
  fixer: &orpo {method: orpo, data: fixer, max_length: 8192, overlong: drop}
arms:
  indep:
    planner: {<<: *orpo, data: planner-indep}
  collab:
    planner: {<<: *orpo, data: planner-collab}
evaluation: {sampled: false}
