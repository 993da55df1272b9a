"""The clients for servers that speak vLLM's `/v1/completions` or OpenAI's `/v1/chat/completions`."""
