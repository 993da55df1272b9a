"""Training by the user's own program."""

import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rollmill.core.config.training import PLACEHOLDER
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.progress import say
from rollmill.engines.checkpoints import ADAPTER, MODEL, file_names
from rollmill.engines.gpus import Lease
from rollmill.prompts.renderer import Renderer
from rollmill.store.atomic import write_jsonl
from rollmill.training.examples import Example
from rollmill.training.weights import TrainingFolder, add_tokenizer, merge_adapter, prepare_for_engines


def run_command(
    key: str,
    command: Sequence[str],
    examples: Sequence[Example],
    *,
    base: Path,
    renderer: Renderer,
    workspace: TrainingFolder,
    seed: int,
    lease: Lease,
) -> None:
    """Leaves a complete model folder in the workspace's output."""
    data = workspace.scratch / "data.jsonl"
    write_jsonl(
        data, (each.row | {name: ids.tolist() for name, ids in each.ids.items()} for each in examples)
    )
    values = {
        "model": _with_template(base, renderer, workspace.scratch / "model"),
        "data": data,
        "output": workspace.output,
        "checkpoints": workspace.checkpoints,
        "seed": seed,
        "gpus": len(lease.devices),
    }
    # One pass over each word: a value is never split, and never searched for placeholders itself.
    words = [PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in command]
    say(f"{key}: running {shlex.join(words)}")
    try:
        status = subprocess.run(
            words, stdin=subprocess.DEVNULL, pass_fds=(workspace.lock, lease.descriptor), check=False
        ).returncode
    except OSError as error:
        raise InputError(f"{key}.command: '{words[0]}' cannot be started: {error.strerror}.") from None
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise InfrastructureError(
            f"{key}.command {ending}. Its checkpoints in {workspace.checkpoints} are kept."
        )
    _complete_output(key, base, renderer, workspace)


def _with_template(base: Path, renderer: Renderer, view: Path) -> Path:
    """The base model under the chat template that it was sampled with, without a copy of its weights."""
    view.mkdir()
    add_tokenizer(view, renderer)
    for file in base.iterdir():
        if not (view / file.name).exists():
            (view / file.name).symlink_to(file.resolve())
    return view


def _complete_output(key: str, base: Path, renderer: Renderer, workspace: TrainingFolder) -> None:
    output = workspace.output
    if not ADAPTER.missing(file_names(output)):
        merge_adapter(base, output.rename(workspace.scratch / "adapter"), output)
    output.mkdir(exist_ok=True)
    add_tokenizer(output, renderer)
    if missing := MODEL.missing(file_names(output)):
        raise InputError(
            f"{key}.command succeeded, but {{output}} holds no {missing}. It must save there a model or a "
            "LoRA adapter, as `save_pretrained` does."
        )
    prepare_for_engines(output, renderer)
