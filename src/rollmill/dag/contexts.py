"""Reruns a generate job when its server's context has been raised, which no setting or file shows.

The job notes the context length that truncated its rows. Once the server's is larger, the note gives way to
a new mark, which is in the job's params. The mark stays after the rerun, so the next run has nothing to do.
"""

import uuid
from pathlib import Path

from rollmill.core.plan import Plan
from rollmill.core.progress import say
from rollmill.engines.pool import known_context_length
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout


def notice_raised_contexts(plan: Plan) -> None:
    """Contacts a server only if its context has truncated a row."""
    config, layout = plan.config, Layout(plan.config.output)
    for name, model in config.models.items():
        notes = [
            path
            for stage in config.stages
            if stage.model == name and model.engine == "server"
            for tree in plan.trees
            for shard in range(config.shards)
            if (path := layout.context_limit(tree.name, stage.name, shard)).exists()
        ]
        length = (notes and known_context_length(model)) or 0
        if stale := [path for path in notes if length > _noted_length(path)]:
            say(f"models.{name}: the context is larger now, so the rows that it cut will be drawn again.")
        for path in stale:
            write_text(_mark(path), uuid.uuid4().hex)
            path.unlink(missing_ok=True)


def context_mark(layout: Layout, tree: str, stage: str, shard: str) -> str:
    mark = _mark(layout.context_limit(tree, stage, shard))
    return mark.read_bytes().hex() if mark.exists() else ""


def _noted_length(note: Path) -> int:
    try:
        return int(note.read_bytes())
    except ValueError:
        return 0  # the job writes it anew


def _mark(note: Path) -> Path:
    return note.with_suffix(".moved")
