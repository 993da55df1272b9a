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
        self._weights: torch.Tensor | None = None
        if sampling.temperature == 0:
            self._tokens = logits.argmax()[None]
            return
        weights = ((logits - logits.max()).double() / sampling.temperature).softmax(0)
        if 0 < sampling.top_k < len(weights):
            weights, tokens = weights.topk(sampling.top_k)
            weights = weights / weights.sum()
        elif sampling.top_p < 1:
            likely, tokens = weights.topk(min(LIKELY_TOKENS, len(weights)))
            weights, tokens = (
                (likely, tokens) if likely.sum() >= sampling.top_p else weights.sort(descending=True)
            )
        else:
            tokens = torch.arange(len(weights), device=weights.device)
        kept = int((weights.cumsum(0) < sampling.top_p).sum()) + 1 if sampling.top_p < 1 else None
        self._weights, self._tokens = weights[:kept], tokens[:kept]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._log_total)

    def draw(self, generator: torch.Generator) -> tuple[int, float]:
        """A token, and its log-probability before temperature and truncation.

        Tokens race, each against a noise of its own. Rounding, which differs with the batch, then matters
        only in a photo finish, whereas it would shift every boundary of a cumulative sum.
        """
        winner = 0
        if self._weights is not None:
            noise = torch.rand(len(self._logits), generator=generator, device=self._logits.device)
            winner = int((self._weights / -noise[self._tokens].log()).argmax())
        token = int(self._tokens[winner])
        return token, float(self._logits[token]) - self._log_total
