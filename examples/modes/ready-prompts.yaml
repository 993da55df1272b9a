# Ready-made user prompts replace the schema, question and evidence. `prompts` names a file or a hub data set.
preset: mats

data:
  - {split: train, path: data/questions.json, prompts: data/prompts.jsonl}
  # - {split: dev, path: bird/dev.json, databases: bird/dev_databases, prompts: griffith-bigdata/bird_dev_prompts}

models:
  planner: {engine: server, url: "http://localhost:8100", served_name: planner, revision: sft-1}
  fixer: {engine: server, url: "http://localhost:8102", served_name: fixer, revision: sft-1}

stages:
  - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
  - {name: error-fixer, model: fixer, prompt: error-fixer, k: 2, when: "draft.status != 'ok'"}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
