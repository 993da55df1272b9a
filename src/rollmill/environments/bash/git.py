"""Git's plumbing, and which files of a user's folder belong to its repository.

It runs on scratch repositories of our own, and never sees a folder that an agent could write.
"""

import io
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rollmill.core.errors import InfrastructureError
from rollmill.environments.bash.files import FOLDER, Entry, File, Files, is_incidental, overlay, parents, walk

_SECTION = b"\ndiff --git "
_DIFF = ("diff-tree", "--patch", "--binary", "--no-renames", "before", "after")
_CONFIG = "[core]\nrepositoryformatversion = 0\nprotectNTFS = false\nautocrlf = false\n"
_NO_MONITOR = ("-c", "core.fsmonitor=")  # a program that a clone's own settings may name
_IDENTITY = "[user]\nname = agent\nemail = agent@localhost\n"


class Refused(Exception):
    """Git turned down a commit's name or a patch. The message is its own."""


def read_commit(clone: Path, commit: str, max_bytes: int) -> Files | None:
    """The files of a commit in the user's clone, or None if they are larger than `max_bytes`."""
    return _read_tree(_in_clone(clone), commit, max_bytes)


def find_branch(clone: Path, name: str) -> str | None:
    """The full name of a local branch or, failing that, of a remote's."""
    listed = _in_clone(clone).attempt(
        "for-each-ref", "--format=%(refname)", f"refs/heads/{name}", f"refs/remotes/*/{name}"
    )
    return next((ref for ref in os.fsdecode(listed).splitlines() if ref.endswith(f"/{name}")), None)


def subject(clone: Path, commit: str) -> str:
    text = _in_clone(clone).attempt("cat-file", "commit", commit).decode(errors="replace")
    return text.partition("\n\n")[2].partition("\n")[0]


def tracked(bare: Path) -> set[str] | None:
    """The files of its last commit, or None where there is no such repository or commit."""
    with suppress(Refused):
        if (bare / "HEAD").exists():
            listed = _in_clone(bare).attempt("ls-tree", "-r", "-z", "--name-only", "HEAD")
            return set(os.fsdecode(listed).split("\0"))
    return None


def commit_id(clone: Path, name: str) -> bytes:
    return _in_clone(clone).attempt("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")


def ignored(folder: Path, patterns: Sequence[str]) -> set[str]:
    """The untracked paths that the user's git ignores in `folder`, or `patterns` where it has no rule."""
    clone = _in_clone(folder)
    with _scratch() as empty:
        (rules := empty.folder / "ignored").write_text("\n".join(patterns))
        place = () if _is_versioned(clone) else (f"--git-dir={empty.folder}/.git", "--work-tree=.")
        listing = ("ls-files", "-z", "--others", "--ignored", f"--exclude-from={rules}", "--exclude-standard")
        listed = clone(*_NO_MONITOR, *place, *listing)
    return {name.rstrip("/") for name in os.fsdecode(listed).split("\0") if name}


def _is_versioned(clone: "_Git") -> bool:
    """Not a folder that an outer repository ignores whole, as a project does its downloaded tasks."""
    try:
        if not clone.attempt("rev-parse", "--show-prefix").strip():
            return clone.attempt("rev-parse", "--is-inside-work-tree") == b"true\n"
    except Refused:
        return False
    every = (*_NO_MONITOR, "ls-files", "-z", "--cached", "--others")
    ignored = clone(*every, "--ignored", "--exclude-standard")
    return set(clone(*every).split(b"\0")) != set(ignored.split(b"\0"))


def history(files: Files) -> Files:
    """A `.git` folder whose one commit holds the files. Equal files give the same commit id."""
    with _scratch(compression=1) as git:
        git.commit("main", files)
        git("read-tree", "main")
        (git.folder / ".git/config").write_text(_CONFIG + _IDENTITY)
        return {f".git/{entry.name}": entry.read() for entry in walk(git.folder / ".git")}


def diff(before: Files, after: Files) -> str:
    """A patch for `git apply`. Changes that are not UTF-8 take git's binary form, so it is always text."""
    with _scratch() as git:
        git.commit("before", before)
        git.commit("after", after)
        sections = git(*_DIFF).split(_SECTION)
        if not all(map(_is_text, sections)):
            (git.folder / ".git/info/attributes").write_text("* -diff\n")
            binary = git(*_DIFF).split(_SECTION)
            sections = [one if _is_text(one) else other for one, other in zip(sections, binary, strict=True)]
    # Only a link's target has no binary form.
    return _SECTION.join(sections).decode(errors="replace")


def apply(files: Files, patch: str, max_bytes: int, *options: str) -> Files:
    """The files after a patch. It changes git's index alone, so no path in it reaches a file system."""
    text = patch.encode(errors="replace").removesuffix(b"\n") + b"\n"
    with _scratch() as git:
        git.commit("main", files)
        git("read-tree", "main")
        git.attempt("apply", "--cached", "--whitespace=nowarn", *options, feed=text)
        patched = _read_tree(git, git.attempt("write-tree").decode().strip(), max_bytes)
    if patched is None:
        raise Refused(f"the patched repository is larger than {max_bytes // 10**6:,} MB")
    return overlay({name: file for name, file in files.items() if file.mode == FOLDER}, patched)


class _Git:
    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.folder, self._variables = folder, variables | {"LC_ALL": "C"}

    def __call__(self, *arguments: str, feed: bytes = b"") -> bytes:
        try:
            return self.attempt(*arguments, feed=feed)
        except Refused as error:
            raise InfrastructureError(f"git {arguments[0]} failed in {self.folder}: {error}") from None

    def attempt(self, *arguments: str, feed: bytes = b"") -> bytes:
        """For input that git may rightly refuse."""
        try:
            done = subprocess.run(
                ["git", *arguments], cwd=self.folder, env=self._variables, input=feed, capture_output=True
            )
        except OSError as error:
            raise InfrastructureError(f"Cannot run git, which bash tasks need: {error}.") from None
        complaint = done.stderr.decode(errors="replace").strip()
        if done.returncode < 0 or "No space left" in complaint or "quota exceeded" in complaint:
            raise InfrastructureError(f"git {arguments[0]} failed in {self.folder}: {complaint or 'killed'}")
        if done.returncode:
            raise Refused(complaint)
        return done.stdout

    def commit(self, branch: str, files: Files) -> None:
        stream = [f"commit refs/heads/{branch}\n".encode()]
        stream.append(b"committer rollmill <rollmill@localhost> 946684800 +0000\ndata 5\nStart\n")
        for name, (mode, content) in sorted(files.items()):
            if mode != FOLDER:
                quoted = b"".join(b"\\%03o" % byte for byte in os.fsencode(name))
                stream += [b'M %o inline "%s"\ndata %d\n' % (mode, quoted, len(content)), content, b"\n"]
        self("fast-import", "--quiet", "--depth=0", feed=b"".join(stream))


def _in_clone(clone: Path) -> _Git:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    is_bare = all(os.path.lexists(clone / name) for name in ("HEAD", "objects", "refs"))
    return _Git(clone, variables | ({"GIT_DIR": "."} if is_bare else {}))  # so git looks no further up


@contextmanager
def _scratch(compression: int = 0) -> Iterator[_Git]:
    """An empty repository that no configuration of the user or the system reaches."""
    with tempfile.TemporaryDirectory(prefix="rollmill-git-") as name:
        folder = Path(name)
        for part in ("objects", "refs/heads", "info"):
            (folder / ".git" / part).mkdir(parents=True)
        (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
        packing = f"compression = {compression}\nlogAllRefUpdates = false\n[fastimport]\nunpackLimit = 0\n"
        (folder / ".git/config").write_text(_CONFIG + packing)
        isolation = {"HOME": name, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
        yield _Git(folder, {"PATH": os.environ.get("PATH", os.defpath), **isolation})


def _read_tree(git: _Git, tree: str, max_bytes: int) -> Files | None:
    if tree.startswith("-") or "\0" in tree:
        raise Refused(f"{tree!r} cannot name a commit")
    files, blobs, size = {}, [], 0
    for line in git.attempt("ls-tree", "-r", "-l", "-z", tree).split(b"\0")[:-1]:
        description, _, path = line.partition(b"\t")
        mode, kind, blob, length = description.split()
        if is_incidental(name := os.fsdecode(path)) or ".." in name.split("/"):
            continue
        if kind != b"blob":  # a submodule
            files[name] = File(FOLDER, b"")
        elif not length.isdigit():
            raise Refused(f"the content of {name} is missing")
        else:
            blobs.append((name, int(mode, 8), blob, int(length)))
            size += int(length)
    if size > max_bytes:
        return None
    contents = io.BytesIO(git("cat-file", "--batch", feed=b"".join(blob + b"\n" for *_, blob, _ in blobs)))
    for name, file_mode, _, file_size in blobs:
        contents.readline()
        files[name] = File(file_mode, contents.read(file_size))
        contents.readline()
    return files


def _is_text(content: bytes) -> bool:
    return b"\0" not in content and content.decode(errors="replace").encode() == content


# The files of a user's folder that belong to its repository. The rest can hold keys.

# These count as ignored even where nobody has said so.
_SECRETS = (
    *(".env*", "*.env", "!.env*.example", "!.env*.sample", "!.env*.template"),
    *(".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials", ".ssh/", ".aws/", ".gnupg/", ".kube/"),
    *("id_rsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key", "*.p12", "*.pfx", "*.tfstate", "*.tfvars"),
    *(f"{name}.{kind}" for name in ("*credentials", "*secrets") for kind in ("json", "toml", "yaml", "yml")),
)
# Ignored, but made from the code and needed by its tests.
_BUILT = re.compile(
    r"\.(so(\.\d+)*|a|o|class|jar)$|(^|/)(_version|\w+_pb2(_grpc)?)\.py$|\.egg-info/"
    r"|(^|/)node_modules/(?!(.*/)?\.(?!bin/|pnpm/))"
)


def working_files(folder: Path) -> tuple[list[Entry], list[str]]:
    """The repository's files, and the names of those that are left out."""
    entries = list(walk(folder))
    hidden = ignored(folder, _SECRETS)
    for inner in sorted({parent for entry in entries for parent in parents(entry.name)}):
        if hidden.isdisjoint([*parents(inner), inner]) and (folder / inner / ".git").exists():
            hidden |= {f"{inner}/{name}" for name in ignored(folder / inner, _SECRETS)}
    kept, left_out = [], []
    for entry in entries:
        is_built = _BUILT.search(entry.name) and "/site-packages/" not in entry.name
        if is_built or hidden.isdisjoint([*parents(entry.name), entry.name]):
            kept.append(entry)
        else:
            left_out.append(entry.name)
    return kept, left_out
