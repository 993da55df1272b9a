"""A `vllm serve` that lives as long as one job."""
