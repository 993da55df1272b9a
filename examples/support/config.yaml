# Run from this folder. See docs/environments.md. The shop and its tasks are model-written.
environments:
  support: {class: desk.py:Support}
data:
  - {split: train, path: chats.jsonl, environment: support}
models:
  agent: {engine: transformers, model: Qwen/Qwen2.5-1.5B-Instruct}
  # Rewards are only as fair as the customer is faithful, so give this part to the best model that you can.
  customer: {engine: transformers, model: Qwen/Qwen2.5-1.5B-Instruct}
stages:
  - name: agent
    model: agent
    environment: support
    prompt: ask.jinja
    system: |
      You are the support agent of a plant nursery. In each turn, either call a tool or write to the customer.
      - Find the customer's orders by their email address, and act on no others.
      - An order can be cancelled, or its address changed, only while its status is packing.
      - A plant that has died is replaced only within 30 days of its delivery.
      - Before any change, say what you will do and wait for the customer to confirm it.
    k: 4
    max_turns: 14
    max_tokens: 256
pairs:
  - {name: agent, stage: agent}
exports: {sft: [agent]}
