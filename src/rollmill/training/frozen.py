"""The models of online RL besides the policy, and all of them that can change what it learns."""

from collections.abc import Callable
from dataclasses import dataclass

from rollmill.core.config import Config
from rollmill.core.config.references import frozen_stages
from rollmill.core.config.stages import Stage
from rollmill.core.generation import ModelFiles
from rollmill.core.ids import digest
from rollmill.environments.loader import Environments
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.templates import template_source

_UNREAD = {"model", "prompt", "max_k", "episodes_at_once"}


@dataclass(frozen=True)
class Weights:
    """Where the models' files are found."""

    of_stage: Callable[[str], ModelFiles]
    of_model: Callable[[str], ModelFiles]  # as configured, for one that an environment asks


def surroundings(config: Config, stage: Stage, signal: str | None, weights: Weights) -> str:
    """A digest of what decides the stage's episodes and rewards, apart from the tasks."""
    above, below = frozen_stages(config, stage, signal)
    stages = [*above, stage, *below]

    def model(name: str, files: ModelFiles) -> object:
        renderer = Renderer(settings := config.models[name], files.folder)
        return (
            files.fingerprint,
            renderer.template().source,
            renderer.template_kwargs,
            settings.context_length,
        )

    with Environments.of(config) as environments:
        environment = environments[stage.environment]
        code = environment.setup.code
        return digest(
            environment.episode_settings() if any(each.many_turn for each in stages) else None,
            code and (code.digest, code.options),
            environment.installed(),
            [model(name, weights.of_model(name)) for name in environments.asked(stages)],
            [
                (
                    each.model_dump(mode="json", exclude=_UNREAD | {"k"} if each is stage else _UNREAD),
                    template_source(each.prompt),
                    model(each.model, weights.of_stage(each.name)),
                )
                for each in stages
            ],
        )
