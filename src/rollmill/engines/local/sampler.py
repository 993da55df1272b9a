"""Draws one token from a row of logits."""

import math

import torch

from rollmill.core.generation import Sampling

LIKELY_TOKENS = 256  # enough for nearly every nucleus, and far cheaper to rank than a whole vocabulary


class Distribution:
    """The next token after one history. Samples with that history share it, each with its own draw."""

    def __init__(self, logits: torch.Tensor, sampling: Sampling) -> None:
        self._logits = logits = logits.float()
        self._log_total = float(logits.logsumexp(0))
        self._tokens: torch.Tensor | None = None
        if sampling.temperature == 0:
            self._tokens, self._cumulative = logits.argmax()[None], logits.new_ones(1)
            return
        weights = ((logits - logits.max()).double() / sampling.temperature).softmax(0)
        if 0 < sampling.top_k < len(weights):
            weights, self._tokens = weights.topk(sampling.top_k)
            weights = weights / weights.sum()
        elif sampling.top_p < 1:
            likely, self._tokens = weights.topk(min(LIKELY_TOKENS, len(weights)))
            if likely.sum() < sampling.top_p:
                likely, self._tokens = weights.sort(descending=True)
            weights = likely
        self._cumulative = weights.cumsum(0)
        if sampling.top_p < 1:
            self._cumulative = self._cumulative[: int((self._cumulative < sampling.top_p).sum()) + 1]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._log_total)

    def draw(self, uniform: float) -> tuple[int, float]:
        """The token at that quantile, and its log-probability before temperature and truncation."""
        place = int(torch.searchsorted(self._cumulative, uniform * self._cumulative[-1:], right=True))
        place = min(place, len(self._cumulative) - 1)
        token = place if self._tokens is None else int(self._tokens[place])
        return token, float(self._logits[token]) - self._log_total
