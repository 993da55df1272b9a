"""The client for servers that speak vLLM's `/v1/completions`."""
