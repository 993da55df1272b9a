"""The workflow's own score, as a reward function for RL trainers."""

from rollmill.reward.rewarder import TaskRewarder
from rollmill.reward.tasks import load_tasks

__all__ = ["TaskRewarder", "load_tasks"]
