# Two validators get the same prompt. The fixer sees reply i of one with reply i of the other.
preset: mats

data:
  - {split: train, path: data/questions.json}

models:
  planner: {engine: server, url: "http://localhost:8100", served_name: planner, revision: sft-1}
  validator_sel: {engine: server, url: "http://localhost:8103", served_name: validator_sel, revision: sft-1}
  validator_cond: {engine: server, url: "http://localhost:8104", served_name: validator_cond, revision: sft-1}
  fixer: {engine: server, url: "http://localhost:8102", served_name: fixer, revision: sft-1}

stages:
  - {name: planner, model: planner, prompt: planner, k: 4, top_p: 0.9}
  - {name: validator_sel, model: validator_sel, prompt: validator, output: critique, section: select, k: 2}
  - name: validator_cond
    model: validator_cond
    prompt: validator
    output: critique
    section: condition
    k: 2
    paired_with: validator_sel
  - {name: fixer, model: fixer, prompt: fixer, k: 2, top_p: 0.9}

pairs:
  - {name: planner-collab, stage: planner, signal: value}
  - {name: select, stage: validator_sel, signal: value}
  - {name: condition, stage: validator_cond, signal: value}
  - {name: fixer, stage: fixer, signal: reward}
