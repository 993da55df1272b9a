"""The real chat templates that TRL ships, and conversations to put through them."""

from importlib.util import find_spec
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.prompts.renderer import Renderer
from support.tiny_model import make_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"

FLAT_TOOL = {
    "name": "bash",
    "description": "Runs a command, such as `ls <café>`.",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "One line."}},
    },
}
NESTED_TOOL = {"type": "function", "function": FLAT_TOOL}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


QUESTION = [said("user", "How many rows are there?  12\n\né 表")]
DIALOGUE = [said("system", "Be brief."), *QUESTION, said("assistant", "SELECT 1"), said("user", "Again.")]


def tool_use(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "bash", "arguments": arguments}}
    return [
        *QUESTION,
        said("assistant", "", tool_calls=[call]),
        said("tool", "main.py", tool_call_id="abcdefghi", name="bash"),
    ]


def with_template(folder, name):
    """A tokenizer whose own chat template is TRL's of that name."""
    make_tokenizer(folder)
    (folder / "chat_template.jinja").write_bytes((TEMPLATES / f"{name}.jinja").read_bytes())
    return folder


def renderer_of(folder, **settings):
    return Renderer(Model(model=str(folder), **settings), str(folder))


def smollm2_folder():
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json"):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    return Path(path).parent
