"""A digest of the code and options that can shape a user's episodes, which is all but the scoring.

Uses are found by name, so a doubt costs a redraw and never keeps an old episode.
"""

import ast
import copy
import dis
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollmill.core.ids import digest
from rollmill.environments.base import Environment, Setup
from rollmill.environments.user_code import (
    PICKLED,
    LoadedCode,
    class_files,
    files_of,
    imported,
    is_library,
    read_sources,
)

# No episode runs these. What `read` and `audit` make of a row is in the key as the task itself.
SCORING = frozenset(
    {"extract", "extract_revision", "score", "score_batch", "grade", "feedback", "solution"}
    | {"read", "audit", "cluster", "for_report", "installed", "answer_name", "votes", "models"}
)
_LOOKUPS = {"getattr", "globals", "vars", "locals", "dir", "eval", "exec", "getmembers", "__dict__"}
_LOOKUPS |= {"__subclasses__", "attrgetter", "methodcaller"}
_HARMLESS_DECORATORS = {"cache", "lru_cache", "cached_property", "staticmethod", "classmethod", "property"}
_HARMLESS_DECORATORS |= {"dataclass", "override"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(eq=False)
class _Part:
    """A statement. It gives and uses names: `x` in a module, `.x` of the environment, or a file's path."""

    file: Path
    node: ast.AST
    gives: set[str] = field(default_factory=set)  # none if it counts wherever its file is imported
    uses: set[str] = field(default_factory=set)
    is_inert: bool = False  # it has no effect unless it is named


def episode_code(environment: Environment, code: LoadedCode) -> str:
    """Ask before the first episode, which may leave state behind."""
    found, names = (_of_objects if code.place.startswith(PICKLED) else _of_sources)(environment, code)
    sandbox = environment.setup.sandbox.model_dump(mode="json", exclude_defaults=True)
    return digest(found, sandbox if "setup" in {name.lstrip(".") for name in names} else None)


def _of_sources(environment: Environment, code: LoadedCode) -> tuple[object, set[str]]:
    kind = type(environment)
    classes = {each.__name__ for each in kind.__mro__}
    homes = {getattr(sys.modules.get(each.__module__), "__file__", None) for each in kind.__mro__}
    files = [file for file in code.sources if str(file) in homes or not is_library(str(file))]
    parts = [part for file in files for part in _parts(file, code, classes)]
    scoring = {f".{name}" for name in SCORING}
    names = {*classes, *map(str, class_files(kind)), *{f".{name}" for name in vars(Environment)} - scoring}
    while True:
        names = _reach(parts, names)
        of_scoring = _reach(parts, names | scoring)
        if names & _LOOKUPS:  # it may ask for any name
            unsure = [part for part in parts if not part.gives & scoring]
        else:
            unsure = [part for part in parts if not (part.is_inert or part.gives & of_scoring)]
        if not (more := {name for part in unsure if str(part.file) in names for name in part.gives} - names):
            break
        names |= more
    unused = {name for part in parts for name in part.gives} - names
    texts = sorted(digest([ast.unparse(part.node) for part in own]) for own in _by_file(_used(parts, names)))
    options = {name: repr(value) for name, value in code.options.items() if f".{name}" not in unused}
    return (kind.__name__, texts, options), names


def _by_file(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    return ([part for part in parts if part.file == file] for file in {part.file for part in parts})


def _used(parts: Iterable[_Part], names: set[str]) -> list[_Part]:
    return [part for part in parts if str(part.file) in names and (part.gives & names or not part.gives)]


def _reach(parts: Sequence[_Part], names: set[str]) -> set[str]:
    while (more := names.union(*(part.uses for part in _used(parts, names)))) != names:
        names = more
    return names


def _parts(file: Path, code: LoadedCode, classes: set[str]) -> Iterator[_Part]:
    def part(node: ast.AST, mark: str = "", gives: Iterable[str] | None = None) -> _Part:
        files = {str(each) for each in imported(node, file, code.roots) if each in code.sources}
        names = {mark + name for name in (_given(node) if gives is None else gives)}
        uses = files | _names(node, in_environment=bool(mark))
        return _Part(file, node, names, uses, is_inert=_is_inert(node) and not (files or mark))

    def members(node: ast.ClassDef) -> Iterator[_Part]:
        for member in filter(lambda each: not _is_idle(each), node.body):
            if not (isinstance(member, ast.FunctionDef) and member.name == "__init__"):
                yield (found := part(member, "."))
                if not isinstance(member, _Function):  # in a class's body, a plain name may be a member
                    found.uses |= {f".{each.id}" for each in ast.walk(member) if isinstance(each, ast.Name)}
                continue
            # An option that is only stored counts where its attribute is used.
            given = member.args
            positional = [*given.posonlyargs, *given.args]
            defaults = [
                *[None] * (len(positional) - len(given.defaults)),
                *given.defaults,
                *given.kw_defaults,
            ]
            arguments = dict(zip((each.arg for each in positional + given.kwonlyargs), defaults, strict=True))
            for name, default in list(arguments.items())[1:]:
                yield part(ast.Tuple([ast.Constant(name), default or ast.Constant(None)]), ".", [name])
            for statement in member.body:
                if not _is_idle(statement):
                    yield (found := part(statement, ".", _stored(statement)))
                    found.uses |= {f".{name}" for name in arguments if name in found.uses}

    try:
        statements = ast.parse(code.sources[file]).body
    except (SyntaxError, ValueError):  # reported when it is imported
        return
    for node in filter(lambda each: not _is_idle(each), statements):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                (one := copy.copy(node)).names = [alias]
                yield part(one, gives={alias.asname or alias.name.split(".")[0]} - {"*"})
        elif isinstance(node, ast.ClassDef) and node.name in classes:
            (heading := copy.copy(node)).body = []
            yield from (part(heading, gives=()), *members(node))
        else:
            yield part(node)


def _is_idle(node: ast.stmt) -> bool:
    is_script = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    return (is_script and not node.orelse) or (  # type: ignore[attr-defined]
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )


def _is_inert(node: ast.AST) -> bool:
    if isinstance(node, ast.ClassDef):  # another base may keep a register of its subclasses
        return all(ast.unparse(base).endswith(("Environment", "Session")) for base in node.bases)
    return isinstance(node, _Function) or not any(isinstance(each, ast.Call) for each in ast.walk(node))


def _given(node: ast.AST) -> list[str]:
    """The names that a statement defines, if it does nothing else."""
    if isinstance(node, _Function | ast.ClassDef):
        marks = {ast.unparse(each).partition("(")[0].rpartition(".")[2] for each in node.decorator_list}
        is_plain = marks <= _HARMLESS_DECORATORS or node.name in SCORING
        return [node.name] if is_plain and not node.name.startswith("__") else []
    names = [each.id for each in _targets(node) if isinstance(each, ast.Name)]
    return names if len(names) == len(_targets(node)) else []


def _stored(node: ast.stmt) -> list[str]:
    """The attributes of `self.a = ...`."""
    texts = [ast.unparse(each).partition("self.") for each in _targets(node)]
    return (
        [] if any(before or not name.isidentifier() for before, _, name in texts) else [t[2] for t in texts]
    )


def _targets(node: ast.AST) -> list[ast.expr]:
    targets = node.targets if isinstance(node, ast.Assign) else []
    targets = [node.target] if isinstance(node, ast.AnnAssign) else targets
    return [each for target in targets for each in getattr(target, "elts", [target])]


def _names(code: ast.AST, *, in_environment: bool) -> set[str]:
    names = set()
    for node in ast.walk(code):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.alias(name=name):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name not in _LOOKUPS:
                # A session's own `self.score` is not the environment's.
                names.update([f".{name}"] if in_environment or name not in SCORING else [])
            case ast.Attribute(attr=name):
                names.update([name] if name == "read" else [name, f".{name}"])  # as of any file
            case ast.Constant(value=str(text)) if "{" in text:  # a template may be handed the environment
                names.update(re.findall(r"\.\w+", text))
    return names


def _of_objects(environment: Environment, code: LoadedCode) -> tuple[object, set[str]]:
    """For a class that has no file. Its pickle will not do, as that holds the scoring and a random id."""
    seen: dict[int, tuple[int, object]] = {}
    files: set[Path] = set()
    named: set[str] = set()

    def state(value: Any) -> object:
        if value is None or isinstance(value, str | bytes | int | float):
            return repr(value)
        if isinstance(value, Setup):
            return None
        if isinstance(value, set | frozenset):
            return sorted(digest(state(each)) for each in sorted(value, key=repr))
        if type(value) is tuple:
            return list(map(state, value))
        if id(value) in seen:
            return seen[id(value)][0]
        seen[id(value)] = len(seen), value
        if isinstance(value, types.CodeType):
            named.update(value.co_names)
            modules = [each.argval for each in dis.get_instructions(value) if each.opname == "IMPORT_NAME"]
            files.update(file for module in modules for file in files_of(module, code.roots))
            return state((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            return definition(value)
        if type(value) in (list, dict):
            return state(tuple(value.items() if isinstance(value, dict) else value))
        if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            return state(tuple(getattr(value, name, None) for name in ("__func__", "fget", "fset", "func")))
        with suppress(Exception):
            made = value.__reduce_ex__(4)
            rest = tuple(tuple(each) if isinstance(each, Iterator) else each for each in made)
            return state(getattr(value, "__wrapped__", made) if isinstance(made, str) else rest)
        return type(value).__name__

    def definition(value: Any) -> object:
        module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
        name, file = getattr(value, "__qualname__", value.__name__), getattr(module, "__file__", None)
        if module is value or (module and (module.__name__ == "builtins" or vars(module).get(name) is value)):
            files.update([Path(file)] if file and not is_library(file) else [])
            if file or module is value or module.__name__ != "__main__":
                return module.__name__, name
        if isinstance(value, type):
            skipped = {"__module__", "__firstlineno__", "__static_attributes__", "__slotnames__"}
            skipped |= SCORING if issubclass(value, Environment) else set()
            members = {key: each for key, each in vars(value).items() if key not in skipped}
            return name, state((value.__bases__, *sorted(members.items())))
        cells = tuple(cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        used = {key: value.__globals__[key] for key in _globals(value.__code__) if key in value.__globals__}
        return state((value.__code__, value.__defaults__, value.__kwdefaults__, cells, used))

    found, scoring = [state(environment)], set[str]()
    while called := sorted(named & SCORING - scoring):
        scoring.update(called)
        found += [state(getattr(type(environment), name, None)) for name in called]
    return (found, repr(code.options), sorted(read_sources(files, code.roots).values())), named


def _globals(code: types.CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _globals(each))
    return sorted({*code.co_names, *inner})
