"""The workflow's own score, as a reward function for RL trainers."""

from rollmill.reward.rewarder import TaskRewarder, load_tasks

__all__ = ["TaskRewarder", "load_tasks"]
