"""From a rendered prompt and a seed to completions."""
