"""What a hosted model charges."""

from pydantic import NonNegativeFloat

from rollmill.core.config.section import Section


class Price(Section):
    """In any currency."""

    input: NonNegativeFloat
    """The price of a million tokens of prompts."""
    output: NonNegativeFloat
    """The price of a million tokens of replies, reasoning included."""

    def of(self, input_tokens: float, output_tokens: float) -> float:
        return (self.input * input_tokens + self.output * output_tokens) / 1e6
