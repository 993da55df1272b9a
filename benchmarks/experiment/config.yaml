# Which data trains best: pairs from a fixed `k`, pairs from `max_k`, or the right samples alone?
#     python benchmarks/experiment/questions.py SPIDER_FOLDER WORK_FOLDER
#     cd WORK_FOLDER && rollmill run --configfile config.yaml
data:
  - {split: train, path: warm_start.json, databases: databases, family: gold}  # which no stage samples
  - {split: train, path: fixed.json, databases: databases}
  - {split: train, path: adaptive.json, databases: databases, family: adaptive}  # the same questions
  - {split: dev, path: held_out.json, databases: databases, sample: 600}
schema_text: {style: compact, values: 0, descriptions: false}
grading: {rule: spider, timeout_s: 30}

models:
  # A base model has learnt no chat tokens, so the template ends a reply with the end of the text.
  smol: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M, chat_template: chat.jinja, batch_size: 256}
stages:
  - &planner
    {name: planner, families: [sql], k: 8, model: smol, prompt: planner.jinja, top_p: 0.9, max_tokens: 112, stop: ["\n\n"]}
  - {<<: *planner, name: adaptive, families: [adaptive], k: 4, max_k: 16}
# Twice the tokens that `planner` generates, so that `adaptive` may generate as many.
budget: {tokens: 126910}
pairs:
  - {name: fixed, stage: planner}
  - {name: adaptive, stage: adaptive}
exports: {sft_per_group: 2, groups: []}

# Both stages get the same weights, which are trained once. Remove `bf16` on a CPU that lacks it.
warm_start:
  planner: &warm_start
    {method: sft, families: [gold], learning_rate: 5.0e-4, batch_size: 1, accumulation: 4, trl: {warmup_steps: 10, bf16: true}}
  adaptive: *warm_start

rounds: 2
train_seeds: [1, 2, 3]
arms:
  sft:
    planner: &steps
      {method: sft, learning_rate: 2.0e-4, batch_size: 1, accumulation: 4, trl: {max_steps: 25, warmup_steps: 2}}
  fixed:
    planner: {<<: *steps, method: orpo, beta: 0.5, data: fixed}
  adaptive:
    planner: {<<: *steps, method: orpo, beta: 0.5, data: adaptive}
evaluation: {sampled: false}
