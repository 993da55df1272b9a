"""Bare chat formats: no default system prompt, and no tokenizer needed to render them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ChatFormat:
    template: str
    stop: tuple[str, ...]
    bos: str = ""  # which the tokenizers of this family add to any text


# Stands for the prompt that a chat API renders out of sight. It is in cache keys, so it must never change.
MESSAGES_AS_LINES = (
    r"{% for each in (tools or []) + messages %}{{ each | tojson(sort_keys=true) + '\n' }}{% endfor %}"
)

CHAT_FORMATS = {
    "qwen": ChatFormat(
        "{% for message in messages %}"
        r"{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
        stop=("<|im_end|>", "<|endoftext|>"),
    ),
    # The newlines are those that MATS-style checkpoints were trained on, not those of Meta's template.
    "llama3": ChatFormat(
        "<|begin_of_text|>{% for message in messages %}"
        r"{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n' }}"
        r"{{ message['content'] + '<|eot_id|>\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n' }}{% endif %}",
        stop=("<|eot_id|>", "<|end_of_text|>"),
        bos="<|begin_of_text|>",
    ),
}
