"""A released name, which programs based on examples/agents/grpo_step.py import."""

from rollmill.environments.reading import read_questions as read_tasks

__all__ = ["read_tasks"]
