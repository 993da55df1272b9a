"""What a hosted model charges."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, model_validator

from rollmill.core.config.section import Section, complaint

Money = Annotated[
    NonNegativeFloat, BeforeValidator(lambda given: given.strip("$€£ ") if isinstance(given, str) else given)
]

_SIDES = {"in": "input", "prompt": "input", "out": "output", "completion": "output"}
_UNIT = re.compile(r"(_tokens?)?(_per_(million|1?m|mtok)(_tokens)?)?$", re.IGNORECASE)


class Price(Section):
    """In any currency. `[2.5, 10]` is short for `{input: 2.5, output: 10}`, and one number sets both."""

    input: Money
    """The price of a million tokens of prompts. It may be spelt `prompt`."""
    output: Money
    """The price of a million tokens of replies, reasoning included. It may be spelt `completion`."""

    def of(self, input_tokens: float, output_tokens: float) -> float:
        return (self.input * input_tokens + self.output * output_tokens) / 1e6

    @model_validator(mode="before")
    @classmethod
    def _read_other_spellings(cls, given: Any) -> Any:
        if isinstance(given, int | float | str):
            given = (given, given)
        if isinstance(given, list | tuple):
            if len(given) != 2:
                raise complaint("", "give two prices for a million tokens, as in {input: 2.5, output: 10}.")
            return dict(zip(("input", "output"), given, strict=True))
        if not isinstance(given, dict):
            return given
        sides = [_SIDES.get(side := _UNIT.sub("", str(key)), side) for key in given]
        if len(set(sides)) < len(sides):
            raise complaint("", "two keys name the same price. Keep `input` and `output`.")
        return dict(zip(sides, given.values(), strict=True))
