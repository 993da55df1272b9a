"""Finds the databases of stored tasks in another place."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rollmill.core.config.data import databases_place
from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.environments.sql.databases import content_digest, locate
from rollmill.environments.sql.dialects import MissingDatabaseError, dialect_of, is_server
from rollmill.environments.sql.rows import named_paths, on_server
from rollmill.environments.sql.task import SqlTask


def moved(tasks: Sequence[Task], databases: tuple[str, ...], *, compares: bool) -> list[Task]:
    """Where it `compares`, it reads each file whole, to say if that is not what the run graded on."""
    own = list(map(SqlTask.of, tasks))
    firsts = {task.db_path: task for task in reversed(own)}
    found = {old: _find(old or "", task.db_id, databases) for old, task in firsts.items()}
    users: dict[str, SqlTask] = {}
    digests: dict[str | None, str] = {}
    for old, task in firsts.items():
        if (other := users.setdefault(new := found[old], task)).content_digest != task.content_digest:
            raise InputError(
                f"databases: {new} cannot stand for both {other.db_path} and {old}. Name the folder or the "
                "server that holds them all, or give a list of places."
            )
        if compares and not is_server(new):
            if dialect_of(new).name != task.dialect:
                raise InputError(f"databases: {new} is no {task.dialect} file, as {old} was.")
            digests[old] = content_digest(locate(new), None)
    if changed := [found[old] for old, each in digests.items() if each != firsts[old].content_digest]:
        say(
            f"Warning: {len(changed):,} of {len(digests):,} database files, such as {changed[0]}, are not "
            "byte for byte the run's. Golds and answers both run on them as they are, so rewards may differ."
        )
    return [
        replace(task, db_path=found[task.db_path], content_digest=digests.get(task.db_path)) for task in own
    ]


@functools.lru_cache(4096)
def _find(old: str, db_id: str | None, databases: tuple[str, ...]) -> str:
    try:
        places = list(map(databases_place, databases))
    except ValueError as error:
        raise InputError(f"databases: {error}") from None
    if is_server(old):
        name = on_server(old, None)[0]
        for url in (on_server(each, name)[1] for each in places if isinstance(each, str)):
            with suppress(MissingDatabaseError):
                return locate(url).path
    else:
        roots = [each.absolute() for each in places if isinstance(each, Path)]
        for path in _candidates(Path(old), db_id or Path(old).stem, roots):
            if path.is_file():
                return str(path)
    raise InputError(f"databases: what the run had at {old} is not in {' or '.join(map(str, places))}.")


def _candidates(old: Path, db_id: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Those that keep most of the old path come first, and last a file that was given under another name."""
    for root in roots:
        yield from (root.joinpath(*old.parts[start:]) for start in range(1, len(old.parts)))
        yield from named_paths(root, db_id)
    yield from sorted(roots, key=lambda root: root.name != old.name)
