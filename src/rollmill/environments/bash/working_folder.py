"""The files of a user's folder that belong to its repository. The rest can hold keys."""

import re
from pathlib import Path

from rollmill.environments.bash import git
from rollmill.environments.bash.files import Entry, parents, walk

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
    ignored = git.ignored(folder, _SECRETS)
    for inner in sorted({parent for entry in entries for parent in parents(entry.name)}):
        if ignored.isdisjoint([*parents(inner), inner]) and (folder / inner / ".git").exists():
            ignored |= {f"{inner}/{name}" for name in git.ignored(folder / inner, _SECRETS)}
    kept, left_out = [], []
    for entry in entries:
        is_built = _BUILT.search(entry.name) and "/site-packages/" not in entry.name
        if is_built or ignored.isdisjoint([*parents(entry.name), entry.name]):
            kept.append(entry)
        else:
            left_out.append(entry.name)
    return kept, left_out
