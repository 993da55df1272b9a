"""Stop strings that a server was not told of, applied to its replies."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from rollmill.core.generation import Completion

Decode = Callable[[Sequence[int]], str]


def cut_at_stops(reply: Completion, stops: Sequence[str], decode: Decode | None) -> Completion:
    """As if sampling had ended with the first stop string. Without a tokenizer, the ids are dropped."""
    found = [(start + len(stop), start, stop) for stop in stops if (start := reply.text.find(stop)) >= 0]
    if not found:
        return reply
    _, start, stop = min(found)
    cut = replace(reply, text=reply.text[:start], finish_reason="stop", token_ids=None, logprobs=None)
    if (ids := reply.token_ids) is None or decode is None:
        return cut
    kept = bisect_left(range(len(ids)), True, key=lambda count: stop in decode(ids[:count]))
    return replace(cut, token_ids=ids[:kept], logprobs=reply.logprobs and reply.logprobs[:kept])
