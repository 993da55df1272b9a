"""The checkpoint that an interrupted run resumes from."""

import json
import shutil
from pathlib import Path


def latest_checkpoint(folder: Path) -> Path | None:
    """Removes any that a kill cut short, which transformers would pick and fail on."""
    whole = {}
    for checkpoint in folder.glob("checkpoint-*"):
        try:
            # The trainer writes this file last.
            whole[json.loads((checkpoint / "trainer_state.json").read_bytes())["global_step"]] = checkpoint
        except (FileNotFoundError, ValueError):
            shutil.rmtree(checkpoint)
    return whole[max(whole)] if whole else None
