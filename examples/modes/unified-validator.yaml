# One validator writes four tagged sections. With one fix a critique, fixes pair across critiques.
preset: mats

data:
  - {split: train, path: data/questions.json}

models:
  planner: {engine: server, url: "http://localhost:8100", served_name: planner, revision: sft-1}
  validator: {engine: server, url: "http://localhost:8101", served_name: validator, revision: sft-1}
  fixer: {engine: server, url: "http://localhost:8102", served_name: fixer, revision: sft-1}

stages:
  - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
  - {name: validator, model: validator, prompt: unified-validator, output: critique, k: 2, top_p: 0.9}
  - {name: fixer, model: fixer, prompt: fixer, k: 1, top_p: 0.9}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
  - {name: planner-collab, stage: planner, signal: value}
  - {name: validator-collab, stage: validator, signal: value}
  - {name: fixer, stage: fixer, signal: reward, within: draft}
