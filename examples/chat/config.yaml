# Each row holds a conversation, and the model writes its next turn. Run from this folder. See docs/pipelines.md.
environments:
  chat: {class: chat.py:Chat}
data:
  - {split: train, path: chats.jsonl, environment: chat}
models:
  small: {engine: transformers, model: HuggingFaceTB/SmolLM2-135M-Instruct}
stages:
  - {name: reply, model: small, environment: chat, messages: history, k: 4, max_tokens: 32}
pairs:
  - {name: reply, stage: reply}
exports: {sft: [reply]}
