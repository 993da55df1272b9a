"""Which of an RL trainer's completions were cut off."""

from collections.abc import Mapping
from typing import Any

from rollmill.core.errors import InputError


def finish_reasons(count: int, columns: Mapping[str, Any]) -> list[str]:
    """The caller's own `finish_reason`s or, under TRL, those that its token ids show."""
    if (given := columns.get("finish_reason")) is not None:
        if isinstance(given, str) or len(given) != count:
            raise InputError(
                f"`finish_reason` must be a list with one reason for each of {count} completions."
            )
        return [reason or "stop" for reason in given]
    # TRL passes neither its limit nor its stop tokens, but it passes a method of the trainer that has both.
    trainer = getattr(columns.get("log_metric"), "__self__", None)
    if trainer is None:
        return ["stop"] * count
    limit, stops = trainer.max_completion_length or 0, getattr(trainer, "eos_token_ids", ())
    # A shorter reply without a stop token was ended by a stop string.
    return [
        "length" if ids and len(ids) >= limit and ids[-1] not in stops else "stop"
        for ids in columns["completion_ids"]
    ]
