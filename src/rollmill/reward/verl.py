"""The reward as verl calls it. Name this file in `reward.custom_reward_function.path`."""

from rollmill.environments.sql.ground_truth import unpack
from rollmill.reward.scoring import grade_replies


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: object = None, **_: object
) -> dict[str, float]:
    """verl trains on `score` and logs the rest. It needs the same keys for every reply."""
    (outcome,) = grade_replies([(unpack(ground_truth), solution_str)])
    return {"score": outcome.reward, "acc": float(outcome.correct), "executed": float(outcome.status == "ok")}
