"""A task as the bash environment sees it: its fields, the words for its marks, and how a row is read."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.core.task import TypedTask
from rollmill.environments.bash.git import working_files
from rollmill.environments.bash.image_names import image_files, is_swe_smith, named_image, published_image
from rollmill.tasks.rows import QUESTION_COLUMNS, Row, suggesting_fields


@dataclass(frozen=True, slots=True, kw_only=True)
class BashTask(TypedTask):
    INPUTS = ("schema", "question", "issue", "evidence", "db_id", "ready_prompt")  # one template fits SQL too
    TARGET = ("test_command", "protected", "test_patch", "fail_to_pass", "pass_to_pass", "bug_patch")
    METADATA = ("repo", "base_commit", "image", "image_folder")

    environment: str = "bash"
    evidence: str = ""
    repo: str | None = None  # absolute. Without it, the image's working directory
    base_commit: str | None = None
    image: str | None = None  # as skopeo takes it
    image_folder: str | None = None  # where the audit found it unpacked
    bug_patch: str | None = field(default=None, repr=False)  # turns the image's repository into the task's
    test_command: str | None = None
    protected: list[str] = field(default_factory=list)
    test_patch: str | None = None
    fail_to_pass: list[str] = field(default_factory=list)
    pass_to_pass: list[str] = field(default_factory=list)
    # Only the audit reads it. It is in none of the three objects, so no template or export gets it.
    gold_patch: str | None = field(default=None, repr=False)

    @property
    def issue(self) -> str:
        return self.question

    @property
    def listed_tests(self) -> list[str]:
        return [*self.fail_to_pass, *self.pass_to_pass]

    @property
    def is_on_branch(self) -> bool:
        return self.base_commit == self.task_id

    @property
    def start(self) -> tuple[str | None, ...]:
        """Equal for tasks that start from the same files."""
        return self.repo, self.base_commit, self.image_folder or self.image, self.bug_patch


EXPLANATIONS = {
    "missing_repository": "Its repository was not found, or cannot be read.",
    "missing_image": "Its image could not be fetched. The next run tries again.",
    "bad_image": "Its image cannot be unpacked, or cannot run it.",
    "missing_commit": "Its repository lacks the commit that it starts from.",
    "missing_branch": "Its repository lacks the branch that holds its bug.",
    "repository_too_large": "Its repository is larger than the limit.",
    "bad_test_patch": "The patch that adds its hidden tests does not apply.",
    "no_issue": "It has no issue to show the agent.",
    "no_test_command": "It does not say how to run its tests.",
    "no_tests": "Its test command runs no tests.",
    "test_command_not_found": "Its test command names a program or a file that cannot be started.",
    "tests_already_pass": "Its tests pass before any fix, so doing nothing would count as right.",
    "gold_patch_fails": "Its own fix does not pass its tests here, so a right patch would score zero.",
    "tests_hit_limit": "Before any fix, its tests reach a limit of time or of the sandbox.",
    "pass_to_pass_fails": "A test that should pass before any fix does not, often for lack of a package.",
    "missing_import": "Its tests import a package that the sandbox lacks, so even a good fix may fail.",
    "missing_program": "Its tests run a program that the sandbox lacks, so even a good fix may fail.",
    "missing_file": "Its tests need an ignored or secret file. To let the agent see it, use `git add -f`.",
    "fail_to_pass_missing": "A test that the fix should make pass does not exist.",
    "equals_anything": "The patch adds an object that equals anything, so it scores zero.",
    "tampers_with_tests": "The patch changes how tests are run or judged, so it scores zero.",
}


# An issue's row as a task. A repository that is absent gets the path where it was expected.

_FIELDS = (
    *("repo", "image", "base_commit", "test_command", "protected"),
    *("patch", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS"),
)
SYNONYMS = (QUESTION_COLUMNS, ("evidence", "external_knowledge"), *((name,) for name in _FIELDS))
_NEEDED = (QUESTION_COLUMNS, ("repo",))
_DIFF = re.compile(r"^(?:diff --git|---) ", re.M)


def read_task(clones: "Clones", row: Row) -> BashTask:
    columns = ("issue", "problem_statement", "question")
    unwritten = is_swe_smith(row) and row.text(*columns) is None  # its bugs get their issues in a later step
    with suggesting_fields(row, _NEEDED):
        question, (repo, image) = "" if unwritten else row.required(*columns), clones.place(row)
    is_list = isinstance(row.first(("test_command",))[1], list)
    _, given = row.first(("patch",))
    patch = row.text("patch") if isinstance(given, str) and _DIFF.search(given) else None
    return BashTask(
        **row.labels(),
        question=question,
        excluded=f"no_issue: {row.record.where} has a blank `problem_statement`" if unwritten else None,
        evidence=row.text("evidence") or "",
        repo=repo,
        base_commit=clones.commit(row, repo),
        image=image,
        bug_patch=patch if is_swe_smith(row) and not repo else None,
        test_command=(shlex.join(row.texts("test_command")) or None) if is_list else row.text("test_command"),
        protected=row.texts("protected", separators="\n,;"),
        test_patch=row.text("test_patch"),
        fail_to_pass=row.texts("FAIL_TO_PASS"),
        pass_to_pass=row.texts("PASS_TO_PASS"),
        gold_patch=patch,
    )


def watched_files(source: DataSource, rows: Sequence[Row]) -> Iterator[Path]:
    clones, repos = Clones(source), set()
    for row in rows:
        with suggesting_fields(row, _NEEDED):
            repo, image = clones.place(row)
        yield from image_files(image) if image else ()
        if repo:
            repos.add((repo, clones.commit(row, repo) is not None))
    for repo, at_commit in repos:
        yield from _history_files(Path(repo)) if at_commit else _working_files(repo)


class Clones:
    """Finds the repositories of one task file, looking for each distinct name once."""

    def __init__(self, source: DataSource) -> None:
        if (place := source.repos) and not place.exists():
            raise ConfigError(f"data: `repos` of {source.path} is {place}, which does not exist.")
        self._source = source
        self._repos: dict[str, str] = {}
        self._branches: dict[str, set[str]] = {}

    def place(self, row: Row) -> tuple[str | None, str | None]:
        """Its repository on this machine, and its image. A published image serves where there is no clone."""
        image = named_image(row)
        if row.name("repo") and os.path.isdir(repo := self._repo(row)):  # noqa: PTH112, never raises
            return repo, image
        image = image or (None if self._source.repos else published_image(row))
        names_no_folder = not row.name("repo") or row.name("instance_id", "base_commit")
        return None if image and names_no_folder else self._repo(row), image

    def _repo(self, row: Row) -> str:
        name = row.name("repo") or row.required("repo")
        if name not in self._repos:
            places = row.places(name)
            if clones := self._source.repos:
                short = name.rpartition("/")[2]
                places = [clones / name, clones / name.replace("/", "__"), clones / short, *places]
                if clones.resolve().name in (short, name.replace("/", "__")) and (clones / ".git").exists():
                    places.insert(0, clones)  # before django/django, the package inside the clone
            self._repos[name] = os.path.realpath(next(filter(os.path.isdir, places), places[0]))
        return self._repos[name]

    def commit(self, row: Row, repo: str | None) -> str | None:
        """SWE-smith keeps each bug on a branch named by `instance_id`. Other rows may name a commit."""
        commit, instance = row.name("base_commit"), row.name("instance_id")
        if instance and is_swe_smith(row) and not (commit and repo):
            return instance
        if instance and repo and (is_swe_smith(row) or not commit):
            if repo not in self._branches:
                self._branches[repo] = _branch_names(repo)
            if instance in self._branches[repo]:
                return instance
        return commit


def _branch_names(repo: str) -> set[str]:
    """Empty for a folder that git cannot read, which the audit reports."""
    folder = f"{repo}/.git" if os.path.exists(f"{repo}/.git") else repo  # noqa: PTH110, never raises
    command = ["git", f"--git-dir={folder}", "for-each-ref", "--format=%(refname)"]
    try:
        listed = subprocess.run([*command, "refs/heads", "refs/remotes"], capture_output=True).stdout
    except OSError:
        return set()
    return {re.sub(r"^refs/(heads|remotes/[^/]+)/", "", ref) for ref in os.fsdecode(listed).splitlines()}


def _working_files(repo: str) -> list[Path]:
    """Empty for a folder that cannot be read, which the audit reports."""
    try:
        return [entry.path for entry in working_files(Path(repo))[0]]
    except (OSError, InfrastructureError):
        return []


def _history_files(repo: Path) -> Iterator[Path]:
    """A commit never changes, but a fetch can supply a missing one or move a branch."""
    git = repo / ".git" if os.path.isdir(repo / ".git") else repo  # noqa: PTH112, never raises
    yield from (git / name for name in (".git", "HEAD", "FETCH_HEAD", "packed-refs", "shallow"))
    yield from (Path(folder, name) for folder, _, names in os.walk(git / "refs") for name in names)
