# Run from this folder, with HumanEval.jsonl.gz from github.com/openai/human-eval in it. See docs/environments.md.
environments:
  humaneval: {class: humaneval.py:HumanEval}

data:
  - {split: train, path: HumanEval.jsonl.gz, environment: humaneval, limit: 8}

models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-360M-Instruct}

stages:
  - {name: write, model: small, prompt: write.jinja, environment: humaneval, k: 4, max_tokens: 384}
  - name: repair
    model: small
    prompt: repair.jinja
    environment: humaneval
    when: draft.feedback != "No example failed."
    k: 2
    max_tokens: 384

pairs:
  - {name: write, stage: write}
  - {name: repair, stage: repair}
