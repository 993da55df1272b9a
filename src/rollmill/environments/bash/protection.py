"""Which of a patch's changes are undone before its tests run."""

import posixpath
import re
import tomllib
from collections.abc import Collection
from fnmatch import fnmatchcase

from rollmill.environments.bash.files import LINK, File, Files, overlay, parents

TEST_FILE = re.compile(
    r"test_.*\.(py|sh|c|cc|cpp|rb|txt)|tests?\.(py|sh|js)|.*_test\.\w+|.*_spec\.(rb|lua)|"
    r".*\.(test|spec)\.[cm]?[jt]sx?|.*Tests?\.java"
)
TEST_CODE = re.compile(rb"assert|def test|import.*[tT]est|from.*test|exit")
TEST_FOLDERS = ("tests", "__tests__", "testdata")
# These names are also those of packages, such as django.test, so they count only where they hold tests.
POSSIBLE_TEST_FOLDERS = ("test", "testing", "spec")
RUNNER_FILE = re.compile(
    r"(conftest|sitecustomize|usercustomize)(\..*)?|\.?pytest\.(ini|toml)|tox\.(ini|toml)|setup\.cfg|noxfile\.py"
    r"|.*\.(pth|dist-info|egg-info|egg-link)|(jest|vitest)\.config\..*|\.mocharc\..*"
)
# Files that say what a test command does, by the word that runs them.
RECIPES = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    **dict.fromkeys(("npm", "yarn", "pnpm"), ("package.json", ".npmrc")),
}
CHECKING_WORD = re.compile(r"(?<![a-z])((run)?tests?|checks?|verify|validate|grade|spec|expected)(?![a-z])")


class Protection:
    """The rules for one task. `original` is the repository with the task's own test patch."""

    def __init__(
        self, original: Files, command: str, listed: Collection[str], installed: Collection[str]
    ) -> None:
        self._original = original
        words = [posixpath.normpath(word) for word in re.findall(r"[^\s;&|<>()=:'\"]+", command)]
        self._folders = {"", *(parent for name in original for parent in parents(name))}
        self._listed = {posixpath.normpath(each) for each in listed if not each.startswith("!")}
        self._freed = [posixpath.normpath(each[1:]) for each in listed if each.startswith("!")]
        self._listed.update(name for word in words for name in RECIPES.get(word, ()))
        self._listed.update(
            name
            for name in (*words, *run_as_modules(command))
            if name in original and CHECKING_WORD.search(posixpath.basename(name).lower())
        )
        self._patterns = [pattern for pattern in self._listed if re.search(r"[*?[]", pattern)]
        for name in original:
            if self._is_test(name):
                self._listed.update(
                    parent
                    for parent in parents(name)
                    if posixpath.basename(parent) in POSSIBLE_TEST_FOLDERS
                    and (parent == posixpath.dirname(name) or "/" not in parent)
                )
        guarded = [name for name in original if self.covers(name)]
        # A package `checks/` would be imported in place of the protected `checks.py`.
        self._guarded_modules = {name.removesuffix(".py") for name in guarded if name.endswith(".py")}
        roots = {"", "src", "lib", *map(posixpath.dirname, guarded), *self._folders.intersection(words)}
        self._import_roots = {root for root in roots if not root or f"{root}/__init__.py" not in original}
        self._own_modules = {_module(path) for name in original for path in (*parents(name), name)}
        self._installed = installed

    def covers(self, name: str) -> bool:
        *folders, base = name.split("/")
        return not _matches(name, self._freed) and (
            self._is_test(name)
            or any(folder in TEST_FOLDERS for folder in folders)
            or any(RUNNER_FILE.fullmatch(part) for part in (*folders, base))
            or not self._listed.isdisjoint((*parents(name), name))
            or _matches(name, self._patterns)
        )

    def restore(self, patched: Files) -> Files:
        """The files to test: the patch's, with every protected path as it was."""
        original = self._original
        undone = {
            name
            for name in original.keys() | patched.keys()
            if original.get(name) != patched.get(name) and self._forbids(name, patched.get(name))
        }
        kept = {name: file for name, file in patched.items() if name not in undone}
        return overlay(kept, {name: original[name] for name in undone if name in original})

    def _is_test(self, name: str) -> bool:
        """A module such as `t_test.py` has a test's name and is none."""
        if not TEST_FILE.fullmatch(posixpath.basename(name)):
            return False
        file = self._original.get(name)
        return file is None or not name.endswith(".py") or bool(TEST_CODE.search(file.content))

    def _forbids(self, name: str, file: File | None) -> bool:
        if _matches(name, self._freed):
            return False
        if posixpath.basename(name) == "pyproject.toml" and not self.covers(name):
            return _test_settings(file) != _test_settings(self._original.get(name))
        return self.covers(name) or (file is not None and name not in self._original and self._shadows(name))

    def _shadows(self, name: str) -> bool:
        """Whether a new file would be imported in place of the runner, what it imports, or a test."""
        if "." in posixpath.basename(name) and not name.endswith((".py", ".so")):
            return False
        for module in map(_module, (*parents(name), name)):
            folder, stem = posixpath.split(module)
            hides_installed = folder in self._import_roots and stem in self._installed
            if module in self._guarded_modules or (hides_installed and module not in self._own_modules):
                return True
        return False


def names_tests(path: str) -> bool:
    """Whether a path is that of a test, or of a folder of tests, by its last two parts alone."""
    parts = path.split("/")[-2:]
    return bool(CHECKING_WORD.search(parts[-1].lower())) or parts[0] in TEST_FOLDERS


def run_as_modules(command: str) -> list[str]:
    """The files that `-m` names in a command, whether or not the repository has them."""
    modules = re.findall(r"-m\s+(?:unittest\s+)?([\w.-]+)", command)
    return [f"{module.replace('.', '/')}.py" for module in modules]


def _matches(name: str, patterns: list[str]) -> bool:
    """A pattern that matches a folder matches everything in it."""
    return any(fnmatchcase(path, pattern) for pattern in patterns for path in (*parents(name), name))


def _module(path: str) -> str:
    folder, base = posixpath.split(path)
    return posixpath.join(folder, base.partition(".")[0] if base.endswith((".py", ".so")) else base)


def _test_settings(file: File | None) -> object:
    if file is None:
        return None, None
    try:
        tools = tomllib.loads(file.content.decode()).get("tool", {})
        return file if file.mode == LINK else (tools.get("pytest"), tools.get("tox"))
    except (ValueError, AttributeError, RecursionError):
        return file
