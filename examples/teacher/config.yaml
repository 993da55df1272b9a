# Distils a hosted model's right answers into SFT rows. See docs/engines.md.
# Fill in your provider's address, model and prices, export TEACHER_API_KEY, and run from the checkout.
output: results/teacher

data:
  - {split: train, path: demo/train.jsonl, databases: demo/databases}

models:
  teacher:
    engine: server
    api: chat
    url: https://api.example.com/v1
    served_name: big
    revision: june
    api_key_env: TEACHER_API_KEY
    extra_body: {reasoning_effort: low}
    requests_per_minute: 500
    price: {input: 2.50, output: 10}  # for a million tokens
    max_cost: 1

stages:
  - {name: planner, model: teacher, prompt: planner, k: 2, max_tokens: 4096}

exports:
  sft: [planner]
