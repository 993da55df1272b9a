# The first run. It only trains: run.py asks for its weights and for nothing else.
output: warm_start
cache: cache
seed: 100
data:
  - {split: train, path: warm_start.json, databases: databases, sample: 1000}
schema_text: {style: compact, values: 0, descriptions: false}
grading: {rule: spider, timeout_s: 30}

models:
  # A base model has learnt no chat tokens, so the template ends a reply with the end of the text.
  smol: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M, chat_template: chat.jinja}
stages:
  - {name: planner, model: smol, prompt: planner.jinja}
warm_start:
  planner:
    method: sft
    learning_rate: 5.0e-4
    batch_size: 1
    accumulation: 4
    checkpoint_steps: 25
    trl: {warmup_steps: 10}
