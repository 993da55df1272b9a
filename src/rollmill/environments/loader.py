"""Environments by name. Only this module knows the built-in ones."""

import ast
import base64
import importlib
import inspect
import itertools
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec

from rollmill.core.config import Config
from rollmill.core.config.sandbox import Sandbox
from rollmill.core.errors import ConfigError, RollmillError, UserCodeError, suggest
from rollmill.core.ids import digest, file_digest
from rollmill.environments.base import Environment, Setup
from rollmill.environments.blame import blaming, describe, is_library
from rollmill.environments.on_demand import OnDemand
from rollmill.tasks.rows import Row

BUILT_IN = {
    "sql": "rollmill.environments.sql.environment:SqlEnvironment",
    "bash": "rollmill.environments.bash.environment:BashEnvironment",
}
_PICKLED = "pickled:"


class Definition(msgspec.Struct, frozen=True):
    """All that another process, in another folder, needs to make a user's environment again."""

    place: str  # `file.py:Class`, `module:Class`, or the class or its instance itself, pickled
    options: dict[str, Any]
    folder: str  # where relative paths start
    sandbox: dict[str, Any]  # the run's settings
    code: str = ""  # a digest of its source files

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


class Environments(OnDemand[Environment]):
    """The environments of one run, each made when it is first asked for."""

    def __init__(
        self, defined: Mapping[str, Mapping[str, Any]], setup: Setup, default: str | None = None
    ) -> None:
        """`default` is the environment of the files that name none."""
        super().__init__()
        self.setup, self.names, self.default = setup, [*BUILT_IN, *defined], default
        self.defined = {
            name: Definition(
                place=own["class"],
                options={key: value for key, value in own.items() if key != "class"},
                folder=str(Path.cwd()),
                sandbox=setup.sandbox.model_dump(mode="json", exclude_defaults=True),
            )
            for name, own in defined.items()
        }

    @classmethod
    def of(cls, config: Config, jobs: int = 1, *, cached: bool = True) -> Self:
        only, *others = {stage.environment for stage in config.stages}
        sections = {name: getattr(config, name) for name in ("grading", "sandbox", "schema_text", "exports")}
        setup = Setup(**sections, cache=config.cache_folder if cached else None, jobs=jobs)
        return cls(config.environments, setup, None if others or only in BUILT_IN else only)

    def _make(self, name: str) -> Environment:
        return make_environment(name, self.defined.get(name), self.setup)

    def definition(self, name: str) -> Definition | None:
        """None for a built-in environment."""
        if (defined := self.defined.get(name)) is None:
            return None
        files = _source_files(type(self[name]), Path(defined.folder))
        return msgspec.structs.replace(defined, code=digest(list(map(file_digest, files))))

    def name_for(self, row: Row) -> str:
        """The environment of a row that names none, from the fields that it fills."""
        is_issue = not row.filled("sql", "gold_sql", "query") and row.filled(
            "repo", "issue", "problem_statement"
        )
        return "bash" if is_issue else "sql"


def make_environment(name: str, definition: Definition | None, setup: Setup) -> Environment:
    if definition is None:
        module, _, class_name = BUILT_IN[name].partition(":")
        built_in: type[Environment] = getattr(importlib.import_module(module), class_name)
        return built_in.create({}, setup)
    setup = replace(setup, sandbox=Sandbox.model_validate(definition.sandbox))
    found = _load(f"environments.{name}.class", definition)
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Environment):
        raise ConfigError(f"environments.{name}.class: {kind.__name__} must subclass rollmill.Environment.")
    if all(getattr(kind, each) is getattr(Environment, each) for each in ("score", "score_batch", "grade")):
        raise ConfigError(f"environments.{name}.class: {kind.__name__} needs `score(self, task, answer)`.")
    if isinstance(found, Environment):
        found.setup = setup
    else:
        found = _instance(f"environments.{name}", kind, definition.options, setup)
    if isinstance(found.inputs, str) or not found.inputs:
        raise ConfigError(f'environments.{name}: `inputs` must list field names, as in ("question",).')
    return found


def place_of(environment: object) -> str:
    """A place as it is written, or one for a class or an instance that may exist only in a notebook."""
    if isinstance(environment, str):
        return environment
    import cloudpickle  # type: ignore[import-untyped]

    module = inspect.getmodule(environment if isinstance(environment, type) else type(environment))
    file = getattr(module, "__file__", None)
    by_value = module and file and module.__name__ != "__main__" and not is_library(file)
    if by_value:  # another process may not find its file
        cloudpickle.register_pickle_by_value(module)
    try:
        return _PICKLED + base64.b64encode(cloudpickle.dumps(environment)).decode()
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(f"The environment cannot be sent to another process: {error}.") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _instance(key: str, kind: type[Environment], options: dict[str, Any], setup: Setup) -> Environment:
    if kind.create.__func__ is Environment.create.__func__:  # type: ignore[attr-defined]
        try:
            inspect.signature(kind).bind(**options)
        except TypeError as error:
            raise ConfigError(
                f"{key}: its other keys go to {kind.__name__}.__init__, which {error}."
            ) from None
    with blaming(kind, "__init__", f"the keys of {key}", calls=0):
        return kind.create(options, setup)


def _load(key: str, definition: Definition) -> Any:
    folder, (source, _, name) = Path(definition.folder), definition.place.rpartition(":")
    path = folder / Path(source).expanduser()
    for root in (folder, path.parent) if source.endswith(".py") else (folder,):
        if str(root) not in sys.path:
            sys.path.append(str(root))  # for the modules beside it
    if source.endswith(".py") and not path.is_file():
        raise ConfigError(f"{key}: {source} does not exist. Relative paths start at {folder}.")
    try:
        if definition.place.startswith(_PICKLED):
            return pickle.loads(base64.b64decode(name))
        module = _run_file(path) if source.endswith(".py") else importlib.import_module(source)
    except RollmillError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{key}: {source} cannot be loaded{describe(error)}") from error
    if not isinstance(found := getattr(module, name, None), type):
        classes = [each for each, value in vars(module).items() if isinstance(value, type)]
        raise ConfigError(f"{key}: {source} has no class '{name}'. {suggest(name, classes)}")
    return found


def _run_file(path: Path) -> types.ModuleType:
    """From its source, as cached bytecode misses an edit that is made within a second."""
    source = path.read_bytes()
    name = f"rollmill_environment_{digest(str(path), source)[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _source_files(kind: type, folder: Path) -> list[Path]:
    """The class's own files, and those of the user's modules that they import, even inside a function."""
    kinds = [each for each in kind.__mro__ if each.__module__.split(".")[0] not in ("rollmill", "__main__")]
    own = [getattr(sys.modules.get(each.__module__), "__file__", None) for each in kinds]
    # A pickled class has no module here, but its methods know their file.
    own += [f.__code__.co_filename for each in kinds for f in vars(each).values() if inspect.isfunction(f)]
    files = [Path(file) for file in own if file and file.endswith(".py") and Path(file).is_file()]
    # Any other folder on the path holds libraries, whose thousands of files are not worth reading.
    above = {parent for file in files if not is_library(str(file)) for parent in file.parents}
    roots = [folder, *above.intersection(Path(root).absolute() for root in sys.path)]
    for file in files:
        if not is_library(str(file)):
            files += {each for each in _imported(file, roots) if each.is_file()} - {*files}
    return sorted(set(files))


def _imported(file: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Every file that its import statements could mean."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # reported when it is imported
        return
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for folder, alias in itertools.product(file.parents[level - 1 : level] or roots, node.names):
                parts = f"{package}.{alias.name}".strip(".").split(".")
                for part in parts if parts[0] != "rollmill" else ():
                    folder /= part
                    yield from (folder.with_suffix(".py"), folder / "__init__.py")
