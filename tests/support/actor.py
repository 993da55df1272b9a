"""A scripted model that writes tool calls as a real chat template does."""

import re

from tokenizers import Tokenizer

from rollmill.prompts.replies import open_thought
from support.chats import TEMPLATES, renderer_of, said, with_template
from support.scripted_server import Reply


def tokenizer_for(folder, template):
    """With the template's marks as special tokens, as its own tokenizer has them."""
    with_template(folder, template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(
        sorted(set(re.findall(r"<\|\w+\|>", (TEMPLATES / f"{template}.jinja").read_text())))
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def calling(*calls):
    made = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return said("assistant", "", tool_calls=made)


class Actor:
    """Plays a list of messages, or of raw texts. On odd seeds of the first turn it answers 0 at once."""

    def __init__(self, folder, script, *, sometimes_wrong=True):
        self.renderer, self._script, self._sometimes_wrong = renderer_of(folder), script, sometimes_wrong
        self.prompts, self._turns = [], {}

    def __call__(self, model, prompt, seed):
        self.prompts.append(prompt)
        turn = (
            prompt.count("<|start|>assistant") + len(re.findall(r"assistant(?:\n|<\|end_header)", prompt)) - 1
        )
        turn = self._turns.setdefault(turn, len(self._turns))
        message = (
            said("assistant", "0") if turn == 0 and seed % 2 and self._sometimes_wrong else self._script[turn]
        )
        if isinstance(message, str | Reply):
            return message
        thought = {"reasoning_content": "Hm."} if open_thought(prompt) or "tool_calls" in message else {}
        whole = self.renderer.continuation([said("user", "?")], [message | thought | {"name": "x"}], None)
        return Reply(re.sub(r"<\|\w+\|>\Z", "", whole), token_ids=self.renderer.encode(whole))
