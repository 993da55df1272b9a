"""The token ids that each trainer builds from an exported row, worked out without importing it."""

from dataclasses import dataclass
from typing import Any

from rollmill.core.errors import InputError
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import EARLIER_THOUGHT


@dataclass(frozen=True)
class Trainer:
    name: str
    replies: tuple[str, ...]  # the columns that it reads besides `prompt`
    setting: str | None  # what limits a row's length
    default_length: int | None


TRAINERS = {
    trainer.name: trainer
    for trainer in (
        Trainer("sft", ("completion",), "SFTConfig(max_length={})", 1024),
        Trainer("dpo", ("chosen", "rejected"), "DPOConfig(max_length={})", 1024),
        Trainer("orpo", ("chosen", "rejected"), "ORPOConfig(max_length={})", 1024),
        Trainer("kto", ("completion",), "KTOConfig(max_length={})", 1024),
        Trainer("grpo", (), None, None),
        Trainer("verl", (), "data.max_prompt_length={}", 512),
    )
}


@dataclass(frozen=True)
class Sequences:
    prompt: list[int]
    wholes: list[list[int]]  # the prompt with each reply

    @property
    def length(self) -> int:
        return max(map(len, [self.prompt, *self.wholes]))


def sequences_of(row: dict[str, Any], trainer: Trainer, renderer: Renderer) -> Sequences:
    """As TRL 1.20 and verl 0.9 build them. `renderer` holds the template that the trainer will apply."""
    files, prompt, replies = renderer.files, row["prompt"], [row[key] for key in trainer.replies]
    if isinstance(prompt, list):
        tools = row.get("tools")
        prompt = [{key: value for key, value in each.items() if key != EARLIER_THOUGHT} for each in prompt]
        wholes = [renderer.render(prompt + reply, tools, add_generation_prompt=False) for reply in replies]
        encoded = renderer.encode_batch([renderer.render(prompt, tools), *wholes])
    elif trainer.name == "verl":
        raise InputError("verl reads messages, not rendered strings. Check train.parquet.")
    elif trainer.name == "orpo":
        encoded = renderer.encode_batch([prompt, *(prompt + reply for reply in replies)])
    else:
        eos = files.special_tokens(["eos_token"]).get("eos_token", "")
        texts = [prompt, *(prompt + reply.removesuffix(eos) + eos for reply in replies)]
        encoded = [encoding.ids for encoding in files.tokenizer.encode_batch_fast(texts)]
    if trainer.name == "orpo":  # it adds BOS and EOS itself, wherever the very first or last token is another
        bos_id, eos_id = files.special_id("bos_token"), files.special_id("eos_token")
        opening = [] if bos_id is None or encoded[0][:1] == [bos_id] else [bos_id]
        closed = [ids if eos_id is None or ids[-1:] == [eos_id] else [*ids, eos_id] for ids in encoded[1:]]
        encoded = [opening + ids for ids in (encoded[0], *closed)]
    return Sequences(encoded[0], encoded[1:])
