"""A task's repository as the agent first sees it, and the patch from there to what the agent left."""

import hashlib
import marshal
import os
import threading
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from weakref import WeakValueDictionary

from rollmill.core.errors import InfrastructureError
from rollmill.core.ids import digest
from rollmill.environments.bash import git
from rollmill.environments.bash.files import FOLDER, Entry, File, Files, overlay, walk
from rollmill.environments.bash.git import working_files
from rollmill.environments.bash.image import Image, Unusable, stored_image
from rollmill.environments.bash.task import BashTask
from rollmill.environments.bash.test_ids import file_of, is_doctest
from rollmill.store.atomic import replacing

MAX_REPOSITORY_BYTES = 1_000_000_000
MAX_PATCH_BYTES = 10_000_000
MAX_PATCH_FILES = 5000
TEST_REMOVAL = "Remove F2P Tests"  # the last commit of a SWE-smith branch, which hides the tests
SETUP = "SWE-bench"  # the commit in which its images keep what installing changed


class Repository:
    def __init__(self, folder: Path, task: BashTask, image: Image | None) -> None:
        self.folder, self.image, self._task = folder, image, task
        self._mounted = image.environments if image else []
        self._untracked: set[str] = set()  # what was built in an image
        self.files: Files
        self._history: Files
        self.removed_tests: Files = {}  # which come back for grading
        self.left_out: list[str] = []  # the ignored and secret files of a working folder
        self._lock = threading.RLock()

    def load(self) -> "Repository":
        """Reads the files once, however many episodes ask at the same moment."""
        with self._lock:
            if not hasattr(self, "files"):
                self._load()
        return self

    def _load(self) -> None:
        """An image never changes, so what it takes seconds to make of a large repository is kept with it."""
        task, image = self._task, self.image
        # A bug is one of thousands in its image, which would take as many copies.
        if not image or self.folder != image.repository or task.bug_patch or task.is_on_branch:
            self.files = self._read()
            return
        kept = Path(image.folder, "starts", digest(version("rollmill"), marshal.version, task.base_commit))
        if kept.exists():
            self.files, self._history = (
                {name: File(*file) for name, file in each.items()}
                for each in marshal.loads(kept.read_bytes())
            )
            return
        self.files = self._read()
        both = [{name: tuple(file) for name, file in each.items()} for each in (self.files, self.history())]
        with suppress(InfrastructureError), replacing(kept) as scratch:  # the cache may be another user's
            scratch.write_bytes(marshal.dumps(both))

    @cached_property
    def digest(self) -> str:
        total = hashlib.sha256(Path(self.image.folder).name.encode() if self.image else b"")
        for name, (mode, content) in [*sorted(self.files.items()), *sorted(self.removed_tests.items())]:
            total.update(b"%s\0%o\0%d\0" % (os.fsencode(name), mode, len(content)))
            total.update(content)
        return total.hexdigest()[:32]

    def history(self) -> Files:
        """A `.git` with one new commit, so `git diff` works and `git log` gives nothing away."""
        with self._lock:
            if not hasattr(self, "_history"):
                self._history = git.history({n: f for n, f in self.files.items() if n not in self._untracked})
        return self._history

    def patch_to(self, copy: Path) -> str:
        """Past the patch's limits the largest files are left out, and its first line says so."""
        is_there = copy.is_dir() and not copy.is_symlink()
        found = walk(copy, unlock=True, without=self._mounted) if is_there else ()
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
        touched = _touched(self.files, patch)
        try:
            return git.diff(touched, git.apply(touched, patch, MAX_REPOSITORY_BYTES, "--reverse"))
        except git.Refused:
            return None

    def _read(self) -> Files:
        try:
            if self.image and self.folder == self.image.repository:
                files = self._read_image(self.image.history)
            elif commit := self._task.base_commit:
                files = self._read_commit(self.folder, commit)
            else:
                entries, self.left_out = working_files(self.folder)
                files = _read_all(entries)
        except OSError as error:
            raise Unusable(f"missing_repository: cannot read {error.filename}: {error.strerror}") from None
        if files is None:
            limit = f"{MAX_REPOSITORY_BYTES // 10**6:,} MB"
            raise Unusable(f"repository_too_large: {self.folder} holds more than {limit}")
        return {name: file for name, file in files.items() if name.partition("/")[0] not in self._mounted}

    def _read_image(self, history: Path) -> Files | None:
        """Its working folder, with all that was built there, brought to the task's commit or bug."""
        task, commit = self._task, self._task.base_commit
        if (files := _read_all(list(walk(self.folder, without=self._mounted)))) is None:
            return None
        if (tracked := git.tracked(history)) is not None:
            self._untracked = files.keys() - tracked
        if task.bug_patch:
            return self._with_bug(files, task.bug_patch)
        if not commit or tracked is None or _is_checked_out(history, commit):
            return files
        committed = self._read_commit(history, commit)
        return committed and overlay({name: files[name] for name in self._untracked}, committed)

    def _with_bug(self, files: Files, patch: str) -> Files:
        """As SWE-smith's branch would be, which its images need not hold."""
        before = _touched({name: files[name] for name in files.keys() - self._untracked}, patch)
        try:
            after = git.apply(before, patch, MAX_REPOSITORY_BYTES)
        except git.Refused as error:
            raise Unusable(f"bad_image: the patch that makes the bug does not apply there: {error}") from None
        fixed = {file.content for name, file in before.items() if file != after.get(name) and file.content}
        copies = {name for name in self._untracked if files[name].content in fixed}  # as in build/lib
        files = overlay({name: files[name] for name in files.keys() - before.keys() - copies}, after)
        tests = {file_of(name) for name in self._task.fail_to_pass if not is_doctest(name)}
        hidden = [name for name in files if name in tests and before.get(name) == after.get(name)]
        self.removed_tests = {name: files.pop(name) for name in hidden}
        return files

    def _read_commit(self, clone: Path, commit: str) -> Files | None:
        try:
            if self._task.is_on_branch:
                return self._read_branch(clone, commit)
            return git.read_commit(clone, commit, MAX_REPOSITORY_BYTES)
        except git.Refused as error:
            raise Unusable(f"missing_commit: cannot read {commit} in {clone}: {error}") from None

    def _read_branch(self, clone: Path, name: str) -> Files | None:
        if (branch := git.find_branch(clone, name)) is None:
            raise Unusable(
                f"missing_branch: {clone} has no branch {name}, which should hold this task's bug. "
                "Fetch every branch: git fetch origin '+refs/heads/*:refs/remotes/origin/*'"
            )
        files = git.read_commit(clone, branch, MAX_REPOSITORY_BYTES)
        if files is None or git.subject(clone, branch) != TEST_REMOVAL:
            return files
        try:
            whole = git.read_commit(clone, f"{branch}~1", MAX_REPOSITORY_BYTES)
        except git.Refused:
            raise git.Refused("its tests are in the commit before. Run `git fetch --unshallow`.") from None
        if whole is None:
            return None
        self.removed_tests = {path: file for path, file in whole.items() if files.get(path) != file}
        return files


class Repositories:
    """Shares each repository among those who are using it, and then lets it go."""

    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[tuple[str | None, ...], Repository] = WeakValueDictionary()
        self._lock = threading.Lock()

    def of(self, task: BashTask) -> Repository:
        image = stored_image(task.image_folder) if task.image_folder else None
        if task.image and not image:
            raise Unusable(f"missing_image: {task.image} is not in the cache. Run the workflow to fetch it")
        if image and task.repo in (None, image.workdir):
            folder = image.repository
        elif not task.repo or not (folder := Path(task.repo)).is_dir():
            raise Unusable(f"missing_repository: {task.repo or 'its `repo`'} is not a folder")
        with self._lock:
            repository = self._in_use.setdefault(task.start, Repository(folder, task, image))
        return repository.load()


def _read_all(entries: list[Entry]) -> Files | None:
    if sum(entry.size for entry in entries) > MAX_REPOSITORY_BYTES:
        return None
    return {entry.name: entry.read() for entry in entries}


def _touched(files: Files, patch: str) -> Files:
    """Those that it may name. Git quotes a name that is not ASCII."""
    return {name: file for name, file in files.items() if name in patch or not name.isascii()}


def _is_checked_out(history: Path, commit: str) -> bool:
    with suppress(git.Refused):
        wanted = git.commit_id(history, commit)
        if wanted == git.commit_id(history, "HEAD"):
            return True
        return git.subject(history, "HEAD") == SETUP and wanted == git.commit_id(history, "HEAD~1")
    return False


def _notice(left_out: list[str]) -> str:
    if not left_out:
        return ""
    limits = f"{MAX_PATCH_BYTES // 10**6} MB or {MAX_PATCH_FILES:,} files"
    return f"# {len(left_out):,} left out, as a patch holds at most {limits}. The first: {left_out[0]!a}\n"
