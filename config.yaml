# yaml-language-server: $schema=config.schema.json
# The demo: seven questions through a planner, a validator and a fixer, small enough for a laptop.
# Every key is described in docs/reference.md.
output: results

data:
  # Take out `limit` and run again, and only the three other questions are sampled.
  - {split: train, path: demo/train.jsonl, databases: demo/databases, limit: 4}
  - {split: dev, path: demo/dev.jsonl, databases: demo/databases}

models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}

stages:
  - {name: planner, model: small, prompt: planner, k: 4, temperature: 0.8, top_p: 0.95, max_tokens: 96}
  # So small a model rambles under the built-in `validator`, so this prompt asks it for one sentence.
  - {name: validator, model: small, prompt: demo/validator.jinja, output: critique, k: 2, stop: ["\n"], max_tokens: 64}
  - {name: fixer, model: small, prompt: fixer, k: 2, temperature: 0.8, top_p: 0.95, max_tokens: 64}

pairs:
  - {name: planner-indep, stage: planner, signal: reward}
  - {name: fixer, stage: fixer, signal: reward}
  # These judge a reply by what follows it, and draw more until they are sure. On a CPU that takes long.
  # - {name: planner-collab, stage: planner, signal: value}
  # - {name: validator-collab, stage: validator, signal: value}

# A held-out question gets one reply at each stage. Without this line it gets a whole tree, with a vote.
evaluation: {greedy: true, sampled: false}
