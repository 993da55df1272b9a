"""The reward as verl calls it. Name this file in `reward.custom_reward_function.path`."""

from rollmill.core.soundness import floored
from rollmill.environments.ground_truth import unpack
from rollmill.prompts.replies import parse_reply
from rollmill.reward.scoring import grade_replies


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: object = None, **_: object
) -> dict[str, float]:
    """verl trains on `score` and logs the rest. It needs the same keys for every reply."""
    task = unpack(ground_truth)
    reply = parse_reply(solution_str, task.open_thought)
    (outcome,) = grade_replies([(task, reply.content)])
    (score,) = floored([outcome.reward], [not (outcome.flags or reply.unfinished)])
    return {"score": score, "acc": float(outcome.correct), "executed": float(outcome.status == "ok")}
