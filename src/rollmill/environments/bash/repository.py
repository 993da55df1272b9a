"""A task's repository as the agent first sees it, and the patch from there to what the agent left."""

import hashlib
import os
import threading
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

from rollmill.core.errors import InputError
from rollmill.environments.bash import git
from rollmill.environments.bash.files import FOLDER, Files, walk
from rollmill.environments.bash.git import working_files
from rollmill.environments.bash.task import BashTask

MAX_REPOSITORY_BYTES = 1_000_000_000
MAX_PATCH_BYTES = 10_000_000
MAX_PATCH_FILES = 5000
TEST_REMOVAL = "Remove F2P Tests"  # the last commit of a SWE-smith branch, which hides the tests


class Unusable(InputError):
    """A task cannot run. The message is the audit's "<kind>: <detail>"."""


class Repository:
    def __init__(self, folder: Path, commit: str | None, *, is_branch: bool = False) -> None:
        self.folder, self._commit, self._is_branch = folder, commit, is_branch
        self.removed_tests: Files = {}  # which come back for grading
        self.left_out: list[str] = []  # the ignored and secret files of a working folder
        self._lock = threading.Lock()

    def load(self) -> "Repository":
        """Reads the files once, however many episodes ask at the same moment."""
        with self._lock:
            if not hasattr(self, "files"):
                self.files = self._read()
        return self

    @cached_property
    def digest(self) -> str:
        total = hashlib.sha256()
        for name, (mode, content) in [*sorted(self.files.items()), *sorted(self.removed_tests.items())]:
            total.update(b"%s\0%o\0%d\0" % (os.fsencode(name), mode, len(content)))
            total.update(content)
        return total.hexdigest()[:32]

    def history(self) -> Files:
        """A `.git` with one new commit, so `git diff` works and `git log` gives nothing away."""
        with self._lock:
            if not hasattr(self, "_history"):
                self._history = git.history(self.files)
        return self._history

    def patch_to(self, copy: Path) -> str:
        """Past the patch's limits the largest files are left out, and its first line says so."""
        found = walk(copy, unlock=True) if copy.is_dir() and not copy.is_symlink() else ()
        now = {entry.name: entry for entry in found if entry.mode != FOLDER}
        was = {name: file for name, file in self.files.items() if file.mode != FOLDER}
        sizes = {name: len(file.content) for name, file in was.items() if name not in now}
        for name, entry in now.items():
            original_size = len(was[name].content) if name in was else 0
            if name not in was or entry.size != original_size or entry.read() != was[name]:
                sizes[name] = max(entry.size, original_size)
        kept: list[str] = []
        left_out, room = [], MAX_PATCH_BYTES
        for name in sorted(sizes, key=lambda name: (name not in was, sizes[name], name)):
            if sizes[name] <= room and len(kept) < MAX_PATCH_FILES:
                kept.append(name)
                room -= sizes[name]
            else:
                left_out.append(name)
        before = {name: was[name] for name in kept if name in was}
        after = {name: now[name].read() for name in kept if name in now}
        return _notice(left_out) + (git.diff(before, after) if kept else "")

    def undoing(self, patch: str) -> str | None:
        """The patch that takes this one back, if the files have it."""
        # Git quotes a name that is not ASCII.
        touched = {name: file for name, file in self.files.items() if name in patch or not name.isascii()}
        try:
            return git.diff(touched, git.apply(touched, patch, MAX_REPOSITORY_BYTES, "--reverse"))
        except git.Refused:
            return None

    def _read(self) -> Files:
        try:
            files = self._read_commit(self._commit) if self._commit else self._read_folder()
        except OSError as error:
            raise Unusable(f"missing_repository: cannot read {error.filename}: {error.strerror}") from None
        if files is None:
            limit = f"{MAX_REPOSITORY_BYTES // 10**6:,} MB"
            raise Unusable(f"repository_too_large: {self.folder} holds more than {limit}")
        return files

    def _read_folder(self) -> Files | None:
        entries, self.left_out = working_files(self.folder)
        if sum(entry.size for entry in entries) > MAX_REPOSITORY_BYTES:
            return None
        return {entry.name: entry.read() for entry in entries}

    def _read_commit(self, commit: str) -> Files | None:
        try:
            if self._is_branch:
                return self._read_branch(commit)
            return git.read_commit(self.folder, commit, MAX_REPOSITORY_BYTES)
        except git.Refused as error:
            raise Unusable(f"missing_commit: cannot read {commit} in {self.folder}: {error}") from None

    def _read_branch(self, name: str) -> Files | None:
        if (branch := git.find_branch(self.folder, name)) is None:
            raise Unusable(
                f"missing_branch: {self.folder} has no branch {name}, which should hold this task's bug. "
                "Fetch every branch: git fetch origin '+refs/heads/*:refs/remotes/origin/*'"
            )
        files = git.read_commit(self.folder, branch, MAX_REPOSITORY_BYTES)
        if files is None or git.subject(self.folder, branch) != TEST_REMOVAL:
            return files
        try:
            whole = git.read_commit(self.folder, f"{branch}~1", MAX_REPOSITORY_BYTES)
        except git.Refused:
            raise git.Refused("its tests are in the commit before. Run `git fetch --unshallow`.") from None
        if whole is None:
            return None
        self.removed_tests = {path: file for path, file in whole.items() if files.get(path) != file}
        return files


class Repositories:
    """Shares each repository among those who are using it, and then lets it go."""

    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[tuple[str, str | None], Repository] = WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, task: BashTask) -> Repository:
        if not task.repo or not Path(task.repo).is_dir():
            raise Unusable(f"missing_repository: {task.repo or 'its `repo`'} is not a folder")
        with self._lock:
            fresh = Repository(Path(task.repo), task.base_commit, is_branch=task.is_on_branch)
            repository = self._in_use.setdefault((task.repo, task.base_commit), fresh)
        return repository.load()


def _notice(left_out: list[str]) -> str:
    if not left_out:
        return ""
    limits = f"{MAX_PATCH_BYTES // 10**6} MB or {MAX_PATCH_FILES:,} files"
    return f"# {len(left_out):,} left out, as a patch holds at most {limits}. The first: {left_out[0]!a}\n"
