# Run from this folder. See docs/environments.md.
environments:
  shop: {class: shop.py:Shop}
data:
  - {split: train, path: orders.jsonl, environment: shop}
models:
  small: {engine: transformers, model: Qwen/Qwen2.5-0.5B-Instruct}
stages:
  - {name: clerk, model: small, prompt: ask.jinja, environment: shop, k: 4, max_turns: 5, max_tokens: 256}
pairs:
  - {name: clerk, stage: clerk}
exports: {sft: [clerk]}
