# A draft that fails goes to one fixer, one that runs but is judged wrong to another, and the rest stand.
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
  - name: error-fixer
    model: fixer
    prompt: error-fixer
    k: 2
    when: planner.status != 'ok'
  - name: semantic-fixer
    model: fixer
    prompt: semantic-fixer
    k: 2
    when: planner.status == 'ok' and validator.verdict == 'incorrect'

pairs:
  - {name: planner-collab, stage: planner, signal: value}
  - {name: error-fixer, stage: error-fixer, signal: reward}
  - {name: semantic-fixer, stage: semantic-fixer, signal: reward}
