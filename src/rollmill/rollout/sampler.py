"""One interface over one-turn and many-turn stages."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.generation import ModelFiles
from rollmill.core.records import Prompt
from rollmill.core.task import Task
from rollmill.environments.registry import open_environment
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.attempts import Attempts
from rollmill.rollout.draws import Draw, draws_of
from rollmill.rollout.replies import Replies

Sampler = Replies | Attempts


@contextmanager
def open_sampler(
    config: Config,
    stage: Stage,
    files: ModelFiles,
    renderer: Renderer,
    tasks: Mapping[str, Task],
    prompts: Iterable[Prompt],
    jobs: int = 1,
) -> Iterator[tuple[Sampler, list[Draw]]]:
    """The stage's sampler, and every draw of `prompts` under its cache key."""
    draws = draws_of(prompts, stage, stops=renderer.stop, model=files.fingerprint, seed=config.seed)
    with ExitStack() as stack:
        sampler: Sampler
        if stage.many_turn:
            environment = stack.enter_context(open_environment(stage.environment, config, jobs))
            sampler = Attempts(config, stage, files.fingerprint, renderer, environment, tasks)
            draws = map(sampler.keyed, draws)
        else:
            sampler = Replies(config.cache_folder, config.models[stage.model], files.fingerprint)
        yield sampler, list(draws)
