# The fixer gets a critique that finds nothing wrong.
preset: mats

data:
  - {split: train, path: data/questions.json}

models:
  planner: {engine: server, url: "http://localhost:8100", served_name: planner, revision: sft-1}
  fixer: {engine: server, url: "http://localhost:8102", served_name: fixer, revision: sft-1}

stages:
  - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
  - {name: fixer, model: fixer, prompt: fixer, k: 2, top_p: 0.9}

pairs:
  - {name: planner-collab, stage: planner, signal: value}
  - {name: fixer, stage: fixer, signal: reward}
