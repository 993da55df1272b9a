"""Runs answers that scored on altered copies of their database, to see whether they were only lucky."""

import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rollmill.core.ids import digest
from rollmill.environments.sql.comparison import Comparison, compare
from rollmill.environments.sql.copies import RECIPE, write_altered_copy, write_invented_copy
from rollmill.environments.sql.databases import locate
from rollmill.environments.sql.executor import Executor
from rollmill.environments.sql.hard_coding import is_hard_coded, shows_something_new
from rollmill.environments.sql.messages import Database, QueryPair
from rollmill.store.atomic import write_text
from rollmill.store.cache import LABEL_FILE

_INVENTED = 0  # the altered copies are numbered from 1


class Finding(NamedTuple):
    fragile: bool | None  # None for a wrong answer, and where the gold ran on no copy
    hard_coded: bool


class Probes:
    """Any thread may use it. Without a cache, the copies last until it is closed."""

    def __init__(self, count: int, cache: Path | None) -> None:
        self._numbers, self._cache = range(1, count + 1), cache
        self._building, self._closing = threading.Lock(), ExitStack()

    def build(self, digests: Mapping[Database, str]) -> None:
        for database, content in digests.items():
            for copy_number in (_INVENTED, *self._numbers):
                self._copy(database, content, copy_number)

    def examine(
        self, executor: Executor, scored: Mapping[QueryPair, Comparison], digests: Mapping[Database, str]
    ) -> dict[QueryPair, Finding]:
        seen = {pair: list[Comparison]() for pair in scored if pair.sql != pair.gold_sql}

        def could_be_hard_coded(pair: QueryPair) -> bool:
            return not any(shows_something_new(scored[pair].answer, each.answer) for each in seen[pair])

        for copy_number in self._numbers:
            unsettled = [pair for pair, own in seen.items() if not _differs(own) or could_be_hard_coded(pair)]
            for pair, comparison in self._on_copy(executor, unsettled, digests, copy_number).items():
                seen[pair].append(comparison)
        suspects = list(filter(could_be_hard_coded, seen))
        hard_coded = {
            pair
            for pair, invented in self._on_copy(executor, suspects, digests, _INVENTED).items()
            if not shows_something_new(scored[pair].answer, invented.answer)
            and is_hard_coded(pair, scored[pair], [*seen[pair], invented])
        }
        findings = {}
        for pair, comparison in scored.items():
            fragile = pair in hard_coded or (pair in seen and _differs(seen[pair]))
            findings[pair] = Finding(fragile if comparison.score.correct else None, pair in hard_coded)
        return findings

    def close(self) -> None:
        self._closing.close()

    def _on_copy(
        self, executor: Executor, pairs: list[QueryPair], digests: Mapping[Database, str], copy_number: int
    ) -> dict[QueryPair, Comparison]:
        originals = dict.fromkeys(pair.database for pair in pairs)
        copies = {each: self._copy(each, digests.get(each), copy_number) for each in originals}
        keys = {
            copies[each]: digest(digests[each], RECIPE, copy_number) for each in copies if each in digests
        }
        moved = {pair: replace(pair, database=copies[pair.database]) for pair in pairs}
        compared = compare(executor, moved.values(), keys)
        return {pair: compared[there] for pair, there in moved.items()}

    def _copy(self, database: Database, content: str | None, copy_number: int) -> Database:
        with self._building:
            folder = self._folder / digest(content or database, RECIPE)
            path = folder / f"{copy_number}.sqlite"
            if not path.is_file():
                write_text(folder / LABEL_FILE, Path(database.path).name)
                if copy_number == _INVENTED:
                    write_invented_copy(database.path, path)
                else:
                    write_altered_copy(database.path, path, copy_number)
        return locate(str(path))

    @functools.cached_property
    def _folder(self) -> Path:
        if self._cache:
            return self._cache / "probes"
        folder = tempfile.mkdtemp(prefix="rollmill-probes-")
        self._closing.callback(weakref.finalize(self, _remove, folder, os.getpid()))
        return Path(folder)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a trainer's forked child must not take the copies from its parent
        shutil.rmtree(folder, ignore_errors=True)


def _differs(comparisons: list[Comparison]) -> bool | None:
    verdicts = [each.score.correct for each in comparisons if each.status != "gold_error"]
    return not all(verdicts) if verdicts else None
