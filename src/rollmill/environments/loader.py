"""Environments by name, and what their marks mean. Only this module imports the built-in ones."""

import base64
import functools
import importlib
import inspect
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

import msgspec

from rollmill.core.config import Config
from rollmill.core.config.environments import BUILT_IN, Sandbox
from rollmill.core.config.references import require_known
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, RollmillError, UserCodeError, suggest
from rollmill.core.ids import digest
from rollmill.core.records import UNFINISHED_THOUGHT
from rollmill.core.task import Task, TypedTask
from rollmill.environments.base import Environment, Setup, has_judge, judges
from rollmill.environments.user_code import (
    PICKLED,
    LoadedCode,
    Sources,
    absolute,
    blaming,
    class_files,
    describe,
    files_of,
    forget_if_edited,
    is_library,
    read_sources,
)
from rollmill.store import secrets
from rollmill.store.layout import Layout
from rollmill.tasks.rows import Row

FRAGILE, UNJUDGED = "fragile", "not_judged_yet"
_SHARED = {
    FRAGILE: "It matches the gold on the given data but not on an altered copy, so it may be right by luck.",
    "repeated_question": "Its split asks this question more than once.",
    "heldout_question": "A held-out split asks this question too, so training on it would leak the test.",
    "heldout_gold": "A held-out task is a paraphrase of it, with the same answer, so it would leak the test.",
    "heldout_row": "Its file is listed for training, but the row itself says that it is held out.",
    "corrected_gold": "Your file of corrections replaced its gold answer.",
    "dropped": "Your file of corrections drops it.",
    "no_target": "Its target is blank, so no answer could be judged.",
    "no_stage": "No stage of the config takes tasks of its environment.",
    "no_reply": "The file of replies holds none for it.",
    "failed_request": "The file of replies holds only failed requests for it.",
    UNJUDGED: "The run has not asked the judge about it yet.",
    UNFINISHED_THOUGHT: "The reply ended inside its reasoning, and a thought is never read as an answer.",
    "unknown_tool": "The model called a tool that does not exist.",
    "bad_arguments": "The arguments of a call did not fit its tool.",
    "broken_call": "The model began a call that could not be read, or was cut off in it.",
    "too_many_calls": "One reply held more calls than are run.",
}
_UNKNOWN = "Your own environment gave it this mark."

Places = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_added_folders: list[Path] = []  # those that users' modules have put on `sys.path`


class Definition(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that another process, in another folder, needs to make a user's environment again."""

    place: str  # `file.py:Class`, `module:Class`, or the class or its instance itself, pickled
    options: dict[str, Any]
    folder: str  # where relative paths start
    sandbox: dict[str, Any]  # the run's settings
    code: str = ""  # a digest of its source files
    # Where its score asks models: their settings, the run's seed, and the folder of their accounts.
    models: dict[str, dict[str, Any]] = {}
    seed: int = 0
    spending: str = ""
    roots: list[str] = []  # of its modules, where it has moved. They come before any edited originals

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    def hidden(self, name: str) -> Self:
        """As results hold it. Its secrets are kept for `revealed`."""
        secrets.keep_secrets(self._settings(name))
        return self._with(name, secrets.hidden)

    def revealed(self, name: str) -> Self:
        return self._with(name, lambda settings: secrets.revealed(settings, Path(self.folder)))

    def _settings(self, name: str) -> dict[str, Any]:
        environments = {name: {"class": self.place, **self.options}}
        return {"environments": environments, "sandbox": self.sandbox, "models": self.models}

    def _with(self, name: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Self:
        changed = change(self._settings(name))
        options = changed.pop("environments")[name]
        place = options.pop("class")
        return msgspec.structs.replace(self, place=place, options=options, **changed)


class _Closable(Protocol):
    def close(self) -> None: ...


_Made = TypeVar("_Made", bound=_Closable)


class OnDemand(Generic[_Made]):
    """Things by name, each made when it is first asked for and closed with the rest."""

    def __init__(self) -> None:
        self._made: dict[str, _Made] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._made:
            self._made.popitem()[1].close()

    def __getitem__(self, name: str) -> _Made:
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def _make(self, name: str) -> _Made:
        raise NotImplementedError


class Environments(OnDemand[Environment]):
    """The environments of one run, each made when it is first asked for."""

    def __init__(
        self, defined: Mapping[str, Mapping[str, Any]], setup: Setup, default: str | None = None
    ) -> None:
        """`default` is the environment of the files that name none."""
        super().__init__()
        self.setup, self.names, self.default = setup, [*BUILT_IN, *defined], default
        self._config: Config | None = None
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
    def of(cls, config: Config, jobs: int = 1, *, cached: bool = True, fetches: bool = True) -> Self:
        only, *others = {stage.environment for stage in config.stages}
        sections = {name: getattr(config, name) for name in ("grading", "sandbox", "schema_text", "exports")}
        cache = config.cache_folder
        setup = Setup(
            **sections, cache=cache if cached else None, image_cache=cache, fetches=fetches, jobs=jobs
        )
        environments = cls(config.environments, setup, None if others or only in BUILT_IN else only)
        environments._config = config
        return environments

    def asked(self, stages: Iterable[Stage], *, in_episodes: bool = True) -> list[str]:
        """The models that the environments of these stages may ask, to grade them or in their episodes."""
        names: list[str] = []
        for stage in (each for each in stages if each.environment in self.defined):
            environment = self[stage.environment]
            names += environment.models if in_episodes and stage.many_turn else judges(environment, stage)
        return list(dict.fromkeys(names))

    def _make(self, name: str) -> Environment:
        environment = make_environment(name, self.defined.get(name), self.setup)
        key = f"environments.{name}: {type(environment).__name__}.models"
        names: object = environment.models
        if not (isinstance(names, tuple | list) and all(isinstance(each, str) for each in names)):
            raise ConfigError(
                f'{key} must list the models that `ask` may name, as in ("judge",), and is {names!r:.60}. '
                "If it means something else, rename it."
            )
        if config := self._config:
            for model in environment.models:
                require_known(key, "model in the config's `models`", model, config.models)
                if config.models[model].engine == "replay":
                    raise ConfigError(f"{key}: '{model}' is a replay, which can answer nothing new.")
        return environment

    def definition(self, name: str) -> Definition | None:
        """None for a built-in environment."""
        code = self[name].setup.code if name in self.defined else None
        if not code:
            return None
        definition = msgspec.structs.replace(self.defined[name], code=code.digest)
        if not ((config := self._config) and has_judge(self[name])):
            return definition
        models = {
            each: model.model_dump(mode="json", exclude_defaults=True)
            if (model := config.models[each]).engine == "server"
            else {"engine": model.engine}
            for each in self[name].models
        }
        spending = str(Layout(config.output).spending.absolute())
        return msgspec.structs.replace(definition, models=models, seed=config.seed, spending=spending)

    def name_for(self, row: Row) -> str:
        """The environment of a row that names none, from the fields that it fills."""
        is_issue = not row.filled("sql", "gold_sql", "query") and row.filled(
            "repo", "issue", "problem_statement"
        )
        return "bash" if is_issue else "sql"


def models_in_use(config: Config) -> list[str]:
    """Those that stages sample from, and those that their environments ask."""
    with Environments.of(config) as environments:
        asked = environments.asked(config.stages)
    return list(dict.fromkeys([*(stage.model for stage in config.stages), *asked]))


def make_environment(name: str, definition: Definition | None, setup: Setup) -> Environment:
    if definition is None:
        return _with_setup(getattr(_built_in(name, "environment"), f"{name.title()}Environment"), {}, setup)
    setup = replace(setup, sandbox=Sandbox.model_validate(definition.sandbox))
    found = _load(f"environments.{name}.class", definition)
    kind = found if isinstance(found, type) else type(found)
    if not issubclass(kind, Environment):
        raise ConfigError(f"environments.{name}.class: {kind.__name__} must subclass rollmill.Environment.")
    if all(getattr(kind, each) is getattr(Environment, each) for each in ("score", "score_batch", "grade")):
        raise ConfigError(f"environments.{name}.class: {kind.__name__} needs `score(self, task, answer)`.")
    files = class_files(kind)
    roots = _roots(definition, files)
    sources = read_sources([*_entry(definition), *files], roots)
    setup = replace(setup, code=LoadedCode(definition.place, definition.options, sources, roots))
    if not isinstance(found, Environment):
        found = _instance(f"environments.{name}", kind, definition.options, setup)
    found.setup = setup
    if isinstance(found.inputs, str) or not found.inputs:
        raise ConfigError(f'environments.{name}: `inputs` must list field names, as in ("question",).')
    return found


@functools.cache
def task_type(name: str) -> type[TypedTask]:
    """A built-in environment's view of a task."""
    kind: type[TypedTask] = getattr(_built_in(name, "task"), f"{name.title()}Task")
    return kind


def typed(task: Task) -> Task:
    return task_type(task.environment).of(task) if task.environment in BUILT_IN else task


def with_databases(tasks: list[Task], databases: Places | None, *, compares: bool) -> list[Task]:
    """The SQL tasks among them get theirs from these places."""
    if databases is None:
        return tasks
    places = tuple(map(str, [databases] if isinstance(databases, str | os.PathLike) else databases))
    own = [task for task in tasks if task.environment == "sql"]
    moved = iter(_built_in("sql", "moving").moved(own, places, compares=compares))
    return [next(moved) if task.environment == "sql" else task for task in tasks]


def explain(kind: str) -> str:
    """A flag, a mistake or a kind of exclusion, in words for the reader of a report."""
    known = (_SHARED, *(_built_in(name, "task").EXPLANATIONS for name in BUILT_IN))
    return next((each[kind] for each in known if kind in each), _UNKNOWN)


def _built_in(name: str, module: str) -> types.ModuleType:
    """Each has `environment`, and a light `task` with its view of a task and the words for its marks."""
    return importlib.import_module(f"rollmill.environments.{name}.{module}")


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
        return PICKLED + base64.b64encode(cloudpickle.dumps(environment)).decode()
    except (pickle.PicklingError, TypeError) as error:
        raise ConfigError(f"The environment cannot be sent to another process: {error}.") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _instance(key: str, kind: type[Environment], options: dict[str, Any], setup: Setup) -> Environment:
    try:
        inspect.signature(kind).bind(**options)
    except TypeError as error:
        raise ConfigError(f"{key}: its other keys go to {kind.__name__}.__init__, which {error}.") from None
    with blaming(kind, "__init__", f"the keys of {key}", calls=0):
        return _with_setup(kind, options, setup)


def _with_setup(kind: type[Environment], options: dict[str, Any], setup: Setup) -> Environment:
    """So that `__init__` can read `self.setup`, and still takes only the class's own options."""
    environment = kind.__new__(kind)
    environment.setup = setup
    kind.__init__(environment, **options)
    return environment


def _load(key: str, definition: Definition) -> Any:
    folder, (source, _, name) = Path(definition.folder), definition.place.rpartition(":")
    path = folder / Path(source).expanduser()
    sys.path[:0] = [root for root in definition.roots if root not in sys.path]
    for root in (folder, path.parent) if source.endswith(".py") else (folder,):
        if str(root) not in sys.path:
            sys.path.append(str(root))  # for the modules beside it
    if source.endswith(".py") and not path.is_file():
        raise ConfigError(f"{key}: {source} does not exist. Relative paths start at {folder}.")
    forget_if_edited()
    entry, known = _entry(definition), set(sys.path)
    sources = read_sources(entry, _roots(definition, entry))
    try:
        if definition.place.startswith(PICKLED):
            return pickle.loads(base64.b64decode(name))
        module = _run_file(entry[0], sources) if source.endswith(".py") else importlib.import_module(source)
        _added_folders.extend(Path(each).absolute() for each in sys.path if each not in known)
    except RollmillError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{key}: {source} cannot be loaded{describe(error)}") from error
    if not isinstance(found := getattr(module, name, None), type):
        classes = [each for each, value in vars(module).items() if isinstance(value, type)]
        raise ConfigError(f"{key}: {source} has no class '{name}'. {suggest(name, classes)}")
    return found


def _run_file(path: Path, sources: Sources) -> types.ModuleType:
    source = sources[path]
    name = f"rollmill_environment_{digest(str(path), list(sources.values()))[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _entry(definition: Definition) -> list[Path]:
    """The files that its place may name."""
    if definition.place.startswith(PICKLED):
        return []
    if (source := definition.place.rpartition(":")[0]).endswith(".py"):
        return [absolute(definition.folder / Path(source).expanduser())]
    return list(files_of(source, _roots(definition, [])))


def _roots(definition: Definition, files: list[Path]) -> list[Path]:
    """Where the user's modules are. Installed libraries have thousands of files, not worth reading."""
    above = {parent for file in files if file.is_file() for parent in file.parents}
    named = [Path(each).absolute() for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    folders = [*above.intersection(Path(root).absolute() for root in sys.path), *named, *_added_folders]
    own = (each for each in folders if not (is_library(f"{each}/") or any(each.glob("*.dist-info"))))
    return [Path(definition.folder), *dict.fromkeys(own)]
