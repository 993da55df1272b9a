# Exactly four plans, at 0.5, 0.7, 1.0 and 0.5.
preset: mats

data:
  - {split: train, path: data/questions.json}

models:
  planner: {engine: server, url: "http://localhost:8100", served_name: planner, revision: sft-1}

stages:
  - {name: planner, model: planner, prompt: planner, k: 4, temperature: [0.5, 0.7, 1.0], top_p: 0.9}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
