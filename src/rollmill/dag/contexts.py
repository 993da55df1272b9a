"""Reruns a generate job when its server's context has been raised, which no setting or file shows.

The job lists the walls that its rows met. Once one has moved, the list gives way to a new mark, which is in
the job's params. The mark stays after the rerun, so the run after that has nothing to do.
"""

import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec

from rollmill.core.generation import Wall
from rollmill.core.plan import Plan
from rollmill.core.progress import say
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout


def notice_raised_contexts(plan: Plan) -> None:
    """Contacts a server only if its context has cramped a row."""
    config, layout = plan.config, Layout(plan.config.output)
    for name, model in config.models.items():
        listed = [
            path
            for stage in config.stages
            if stage.model == name and model.engine == "server"
            for tree in plan.trees
            for shard in range(config.shards)
            if (path := layout.walls(tree.name, stage.name, shard)).exists()
        ]
        if not listed:
            continue
        from rollmill.engines.server.gauge import Gauge

        gauge = Gauge(model)
        if moved := [path for path in listed if _has_changed(path, gauge.has_moved)]:
            say(f"models.{name}: the server has more room now, so rows that lacked it will be drawn again.")
        for path in moved:
            write_text(_mark(path), uuid.uuid4().hex)
            path.unlink(missing_ok=True)


def context_mark(layout: Layout, tree: str, stage: str, shard: str) -> str:
    mark = _mark(layout.walls(tree, stage, shard))
    return mark.read_bytes().hex() if mark.exists() else ""


def _has_changed(path: Path, has_moved: Callable[[Wall], bool]) -> bool:
    try:
        walls = msgspec.json.decode(path.read_bytes(), type=list[Wall])
    except (msgspec.DecodeError, UnicodeError):
        return True  # the job writes it anew
    return any(map(has_moved, walls))


def _mark(walls: Path) -> Path:
    return walls.with_suffix(".moved")
