"""For each rule, a digest of just the settings and outside files that shape its output.

Snakemake reruns a job when its digest changes. A needless rerun costs a job's start and no rows, but on a
cluster it waits in the GPU queue, so each digest holds as little as it safely can. It must hold every setting
that the job itself reads, though: an earlier job's rerun is forgotten if that job's output stays the same.
"""

import json
import stat
import uuid
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors, frozen_stages, is_read_below, mixed_stages
from rollmill.core.config.stages import Stage
from rollmill.core.errors import exit_on_error
from rollmill.core.ids import digest, stat_digest
from rollmill.core.plan import Plan
from rollmill.core.progress import say
from rollmill.engines.fetching import watched_files
from rollmill.engines.pool import known_context_length
from rollmill.environments.loader import Environments
from rollmill.environments.reading import references
from rollmill.prompts.templates import template_source
from rollmill.store.atomic import write_text
from rollmill.store.layout import IMAGE_RECORD, Layout

_SAMPLING = {"temperature", "top_p", "top_k", "max_tokens", "stop", "max_episode_tokens", "max_episode_s"}
_TEMPLATE = {"chat_format", "chat_template", "chat_template_kwargs"}
_WEIGHTS = {
    "engine",
    "fields",
    "model",
    "revision",
    "adapter",
    "dtype",
    "args",
    "served_name",
    *_TEMPLATE,
}
_CHAT_WEIGHTS = _WEIGHTS | {"api", "extra_body"}


@dataclass(frozen=True)
class Triggers:
    plan: Plan
    environments: Environments

    @property
    def _config(self) -> Config:
        return self.plan.config

    @cached_property
    def _tasks_as_read(self) -> str:
        """By size and time, since Snakemake would miss a file that an older one has replaced."""
        sources = self._config.data
        with exit_on_error():
            referenced, states = references(sources, self.environments)
            code = [self.environments.default, *map(self._code, self.environments.defined)]
            programs = [str(path) for path in referenced if path.stat().st_mode & stat.S_IXUSR]
            files = stat_digest([*(source.path for source in sources), *referenced]), programs, *states
        return digest(
            version("rollmill"), _dump(self._config, {"data"}), files, code, self._first_templates()
        )

    def _first_templates(self) -> object:
        """Each task records whether its first prompt opens a thought, and is ordered by that prompt."""
        stages = [stage for stage in self._config.stages if not ancestors(self._config, stage)]
        models = [self._config.models[stage.model] for stage in stages]
        templates = [
            path
            for model in models
            for path in watched_files(model)
            if path == model.chat_template or path.name.startswith(("chat_template", "tokenizer_config"))
        ]
        return (
            [
                (_dump(s, {"environment", "families", "system", "messages"}), template_source(s.prompt))
                for s in stages
            ],
            [_dump(model, {"model", *_TEMPLATE}) for model in models],
            stat_digest([*templates, Layout(self._config.output).unread_templates]),
        )

    def prepare(self) -> str:
        environments = sorted({stage.environment for stage in self._config.stages})
        settings = _dump(self._config, {"seed", "schema_text", "audit", "grading", "sandbox"})
        replayed = [
            (stage.environment, stage.families, stat_digest([path]), self._config.models[stage.model].fields)
            for stage in self._config.stages
            if (path := self._config.models[stage.model].path)
        ]
        installed = self._installed(*self._config.stages)
        # Each task carries them, for the reward.
        judges = [self._config.models[name].model_dump_json() for name in self._judges(*self._config.stages)]
        others = (*installed, *replayed, *judges, *self._image_mark())
        return digest(self._tasks_as_read, settings, environments, self._corrections(), *others)

    def _corrections(self) -> str:
        return stat_digest(filter(None, [self._config.audit.corrections]))

    def fetch_images(self) -> str:
        cache = str(self._config.cache_folder.absolute())
        return digest(self._tasks_as_read, self._config.seed, cache, self._image_mark())

    def _image_mark(self) -> list[str]:
        """What `notice_missing_images` leaves."""
        mark = _mark(Layout(self._config.output).used_images)
        return [mark.read_bytes().hex()] if mark.exists() else []

    def _judges(self, *stages: Stage) -> list[str]:
        return self.environments.asked(stages, in_episodes=False)

    def _asked(self, names: Sequence[str]) -> list[object]:
        return [(name, self.fetch_model(name), self._config.seed) for name in names]

    def _installed(self, *stages: Stage) -> list[object]:
        return [self._installations[name] for name in sorted({stage.environment for stage in stages})]

    @cached_property
    def _installations(self) -> dict[str, object]:
        """The code and the programs that each environment in use grades with."""
        names = {stage.environment for stage in self._config.stages}
        with exit_on_error():
            return {name: (self.environments[name].installed(), self._code(name)) for name in names}

    def _code(self, name: str) -> object:
        """With the files' times, since a job may have loaded an edit that has since been undone."""
        code = self.environments[name].setup.code if name in self.environments.defined else None
        return code and (code.place, code.options, code.digest, stat_digest(code.sources))

    def fetch_model(self, name: str) -> str:
        return self._weights[name]

    @cached_property
    def _weights(self) -> dict[str, str]:
        return {
            name: digest(
                _dump(model, _CHAT_WEIGHTS if model.is_chat else _WEIGHTS), stat_digest(watched_files(model))
            )
            for name, model in self._config.models.items()
        }

    def generate(self, tree: str, stages: Sequence[Stage]) -> str:
        return digest([(self._prompts(each), self._samples(tree, each, stages)) for each in stages])

    def contexts(self, tree: str, names: Sequence[str], shard: str) -> list[str]:
        """The marks that `notice_raised_contexts` leaves."""
        marks = (_mark(Layout(self._config.output).context_limit(tree, name, shard)) for name in names)
        return [mark.read_bytes().hex() if mark.exists() else "" for mark in marks]

    def _prompts(self, stage: Stage) -> str:
        above = [_dump(each, {"name", "section", "subtrees"}) for each in ancestors(self._config, stage)]
        return digest(
            self._wording(stage),
            above,
            _dump(self._config, {"shards", "preset", "seed"} if stage.selects else {"shards", "preset"}),
            self.fetch_model(stage.model),
        )

    def _samples(self, tree: str, stage: Stage, grown: Sequence[Stage]) -> str:
        draws_on = stage.is_adaptive or self.plan.asking_for_more(self.plan.tree(tree), [stage.name])
        holds_judge = any(self._config.models[name].loads_weights for name in self._judges(stage))
        grades = draws_on or holds_judge or is_read_below(self._config, stage, grown)
        return digest(
            _dump(stage, _SAMPLING | {"max_turns", "environment"}),
            _dump(self._config, {"seed", "sandbox", "grading"} if stage.many_turn else {"seed"}),
            *(self._installed(stage) if stage.many_turn else ()),
            self._config.models[stage.model].context_length,
            self.fetch_model(stage.model),
            *(self._adapting(tree, stage) if draws_on else ()),
            self.grade([stage.name]) if grades else None,
            *self._asked(self.environments.asked([stage]) if stage.many_turn else ()),
        )

    def _adapting(self, tree: str, stage: Stage) -> list[object]:
        pair_sets = self.plan.asking_for_more(self.plan.tree(tree), [stage.name])
        wishes = (
            [each.model_dump(mode="json", exclude={"where"}) for each in pair_sets],
            mixed_stages(self._config),
        )
        return [stage.max_k, wishes, _dump(self._config, {"budget"})]

    def grade(self, names: Sequence[str]) -> str:
        stages = [self._config.stage(name) for name in names]
        read = [
            (each.output, each.sections, is_read_below(self._config, each, self._config.stages))
            for each in stages
        ]
        settings = _dump(self._config, {"grading", "sandbox"})
        return digest(read, settings, *self._installed(*stages), *self._asked(self._judges(*stages)))

    def choose_pairs(self) -> str:
        limits = [stage.max_k for stage in self._config.stages]
        return digest(_dump(self._config, {"pairs", "seed"}), limits, self._corrections())

    def export(self) -> str:
        models = [self.fetch_model(stage.model) for stage in self._config.stages]
        lineups = [(self._wording(stage), self._config.seed) for stage in self._config.selectors]
        return digest(_dump(self._config, {"exports", "pairs"}), models, *lineups)

    def opening_prompts(self) -> str:
        stages = [(stage, self._config.models[stage.model]) for stage in self._config.stages]
        wording = [(self._wording(stage), _dump(model, _TEMPLATE)) for stage, model in stages]
        return digest(wording, _dump(self._config, {"exports", "grading"}))

    def train(self, round_name: str, name: str) -> str:
        recipe = self.plan.recipes(self.plan.round(round_name))[name]
        stage = self._config.stage(name)
        return digest(
            recipe.model_dump(mode="json"),
            self.plan.trained_rank(self.plan.round(round_name), stage),
            stat_digest(recipe.command_files()),
            self._online(stage, recipe.signal) if recipe.is_online else None,
            self._config.models[stage.model].context_length,
            self.fetch_model(stage.model),
            self._config.seed,
        )

    def _online(self, stage: Stage, signal: str | None) -> object:
        """The stages above reach the job through its rows."""
        stages = [stage, *frozen_stages(self._config, stage, signal)[1]]
        models = [*(each.model for each in stages), *self.environments.asked(stages)]
        return (
            [(self._wording(each), _dump(each, _SAMPLING | {"sections", "subtrees"})) for each in stages],
            [(self.fetch_model(name), self._config.models[name].context_length) for name in models],
            self.grade([each.name for each in stages]),
        )

    def report(self) -> str:
        return digest(
            [tree.name for tree in self.plan.trees],
            _dump(self._config, {"pairs", "evaluation", "exports", "environments", "sandbox"}),
            {name: _dump(model, {"price"}) for name, model in self._config.models.items() if model.price},
        )

    def _wording(self, stage: Stage) -> object:
        unread = _SAMPLING | {"episodes_at_once", "sections", "max_k", "subtrees"}
        return stage.model_dump(
            mode="json", exclude=unread if stage.selects else unread | {"max_candidates"}
        ), template_source(stage.prompt)


def _dump(section: BaseModel, keys: Set[str]) -> object:
    return section.model_dump(mode="json", include=set(keys))


def notice_missing_images(layout: Layout) -> None:
    """Fetches and audits again while an image could not be had, or after one was pruned."""
    folders = json.loads(layout.used_images.read_bytes()).values() if layout.used_images.exists() else ()
    if not all(folder and Path(folder, IMAGE_RECORD).exists() for folder in folders):
        write_text(_mark(layout.used_images), uuid.uuid4().hex)


def notice_raised_contexts(plan: Plan) -> None:
    """Reruns a generate job when its server's context has been raised, which no setting or file shows.

    The job notes the context length that truncated its rows, and only then is the server asked. Once its
    length is larger, the note gives way to a new mark, which stays, so that the next run has nothing to do.
    """
    config, layout = plan.config, Layout(plan.config.output)
    for name, model in config.models.items():
        notes = [
            path
            for stage in config.stages
            if stage.model == name and model.engine == "server"
            for tree in plan.trees
            for shard in range(config.shards)
            if (path := layout.context_limit(tree.name, stage.name, shard)).exists()
        ]
        length = (notes and known_context_length(model)) or 0
        if stale := [path for path in notes if length > _noted_length(path)]:
            say(f"models.{name}: the context is larger now, so the rows that it cut will be drawn again.")
        for path in stale:
            write_text(_mark(path), uuid.uuid4().hex)
            path.unlink(missing_ok=True)


def _noted_length(note: Path) -> int:
    try:
        return int(note.read_bytes())
    except ValueError:
        return 0  # the job writes it anew


def _mark(note: Path) -> Path:
    return note.with_suffix(".moved")
