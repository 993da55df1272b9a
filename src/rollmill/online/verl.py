"""`Online` as a verl agent loop. Name `AgentLoop` in the file of `rollout.agent.agent_loop_config_path`."""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from rollmill.core.errors import InputError
from rollmill.core.generation import Sampling
from rollmill.core.ids import number
from rollmill.core.soundness import floor
from rollmill.online import shared
from rollmill.training.groups import one_sequence


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """verl makes one for each sample, and gives the samples of a group the same `uid`."""

    _lowest = 0.0  # of all rewards so far. An unsound sample earns it, as it cannot see its siblings'

    def __init__(
        self, *given: Any, experiment: str, stage: str, signal: str | None = None, **more: Any
    ) -> None:
        super().__init__(*given, **more)
        self._online = shared(experiment, stage, signal)
        self._online.require_tokenizer(self.tokenizer)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        limits, episode = self.rollout_config, uuid4().hex  # verl sends an episode's turns to one server

        async def policy(
            prompt: list[int], sampling: Sampling
        ) -> tuple[Sequence[int], Sequence[float] | None]:
            output = await self.server_manager.generate(
                request_id=episode,
                prompt_ids=prompt,
                sampling_params=sampling_params | {"max_tokens": sampling.max_tokens},
            )
            served.update(output.extra_fields)
            return output.token_ids, output.log_probs or None

        # The server gives the steps of the weights that sampled. verl needs them of a skipped task too.
        served = dict.fromkeys(("min_global_steps", "max_global_steps"), row.get("global_steps", 0))
        rows = await self._online.group(
            row["task_id"], policy, 1, visit=number(str(row.get("uid"))), max_response=limits.response_length
        )
        pad = [self.tokenizer.pad_token_id]
        reward = rows[0]["reward"] if rows else 0.0
        AgentLoop._lowest = floor([reward, self._lowest])
        empty = pad, pad, [0], [0.0] if sampling_params.get("logprobs") else None
        prompt, response, mask, logprobs = one_sequence(rows) if rows else empty
        if len(prompt) > limits.prompt_length:  # verl would cut it, and train on what was never sampled
            raise InputError(
                f"Task '{row['task_id']}' has a prompt of {len(prompt):,} tokens. "
                "Raise `data.max_prompt_length`."
            )
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            response_logprobs=logprobs,
            reward_score=self._lowest if rows and not rows[0]["sound"] else reward,
            num_turns=len(rows[0]["messages"]) if rows else 0,
            metrics=AgentLoopMetrics(),
            extra_fields=served | {"turn_scores": [], "tool_rewards": [], "reward_extra_info": {}},
        )
