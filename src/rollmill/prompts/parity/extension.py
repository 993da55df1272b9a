"""Turn-by-turn extension: the tokens that an episode keeps, against a fresh rendering of the same turns."""

from collections.abc import Sequence

from rollmill.prompts.parity.difference import Difference, Tokens
from rollmill.prompts.parity.trace import Conversation
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import Json, reasoning_of


def extension_difference(renderer: Renderer, conversation: Conversation) -> Difference | None:
    """The first place where rendering again does not reproduce a reply's prompt, and the reply as sampled."""
    messages = conversation.messages
    replies = [
        position
        for position in range(1, len(messages))
        if messages[position]["role"] == "assistant" != messages[position - 1]["role"]
    ]
    for start, end in zip(replies, [*replies[1:], len(messages)], strict=False):
        so_far = Conversation(conversation.label, messages[:end], conversation.tools)
        whole = so_far.encode(renderer)
        kept = renderer.encode(renderer.render(messages[:start], so_far.tools))
        bridge = None
        if so_far.awaits_reply:
            reply_ids = renderer.encode(_sampled_text(renderer, messages[: start + 1], so_far.tools))
            kept += reply_ids
            if _is_plain_text(messages[start]):
                bridge = renderer.bridge(
                    messages[: start + 1], reply_ids, messages[start + 1 : end], so_far.tools
                )
        kept += bridge or []
        if kept != (whole if bridge else whole[: len(kept)]):
            return Difference(Tokens("rendering again", whole), Tokens("extension", kept), renderer.decode)
    return None


def _sampled_text(renderer: Renderer, history: Sequence[Json], tools: list[Json] | None) -> str:
    """What the model wrote for the last message, as far as a trace can tell."""
    reply = history[-1]
    if _is_plain_text(reply):
        return str(reply["content"])
    if not reasoning_of(reply):
        return ""  # how it spelt a tool call is not recorded
    closed = renderer.render(history, tools, add_generation_prompt=False).rstrip()
    prompt = renderer.render(history[:-1], tools)
    return closed[len(prompt) :].removesuffix(renderer.reply_ending) if closed.startswith(prompt) else ""


def _is_plain_text(reply: Json) -> bool:
    return isinstance(reply.get("content"), str) and not reply.get("tool_calls") and not reasoning_of(reply)
