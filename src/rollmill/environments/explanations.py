"""What each flag and each kind of exclusion means, in words for the reader of a report."""

import functools
import importlib

from rollmill.core.records import UNFINISHED_THOUGHT
from rollmill.environments.loader import BUILT_IN

FRAGILE = "fragile"
_SHARED = {
    FRAGILE: "It matches the gold on the given data but not on an altered copy, so it may be right by luck.",
    "repeated_question": "Its split asks this question more than once.",
    "heldout_question": "A held-out split asks this question too, so training on it would leak the test.",
    "heldout_row": "Its file is listed for training, but the row itself says that it is held out.",
    "corrected_gold": "Your file of corrections replaced its gold answer.",
    "dropped": "Your file of corrections drops it.",
    "no_target": "Its target is blank, so no answer could be judged.",
    "no_stage": "No stage of the config takes tasks of its environment.",
    "no_reply": "The file of replies holds none for it.",
    "failed_request": "The file of replies holds only failed requests for it.",
    UNFINISHED_THOUGHT: "The reply ended inside its reasoning, and a thought is never read as an answer.",
}
_UNKNOWN = "Your own environment gave it this mark."


def explain(kind: str) -> str:
    return _known().get(kind, _UNKNOWN)


@functools.cache
def _known() -> dict[str, str]:
    modules = (importlib.import_module(f"rollmill.environments.{name}.explanations") for name in BUILT_IN)
    return _SHARED | {kind: words for module in modules for kind, words in module.EXPLANATIONS.items()}
