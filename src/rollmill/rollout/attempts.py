"""Samples a many-turn stage."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.episode import Episode
from rollmill.core.ids import digest
from rollmill.core.records import Sample
from rollmill.core.task import Task
from rollmill.engines.protocol import Engine
from rollmill.environments.protocol import Environment
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.cramped import Rows, ServerEpisodes
from rollmill.rollout.draws import Draw
from rollmill.rollout.episode import run_episode
from rollmill.store.cache import RowCache

SPARE_EPISODES, MOST_EPISODES = 32, 256


class Attempts:
    def __init__(
        self,
        config: Config,
        stage: Stage,
        fingerprint: str,
        renderer: Renderer,
        environment: Environment,
        tasks: Mapping[str, Task],
    ) -> None:
        self.cache = RowCache(config.cache_folder, "episodes", fingerprint, Episode)
        model = config.models[stage.model]
        self.rows = (
            ServerEpisodes(self.cache, model, renderer) if model.engine == "server" else Rows(self.cache)
        )
        self._stage, self._fingerprint = stage, fingerprint
        self._renderer, self._environment, self._tasks = renderer, environment, tasks
        self._limits = digest(
            stage.turn_limit,
            stage.max_episode_tokens,
            float(stage.max_episode_s),
            model.context_length,
            environment.episode_settings(),
        )

    def keyed(self, draw: Draw) -> Draw:
        content = self._tasks[draw.prompt.task_id].content_digest
        return replace(draw, key=digest(draw.key, content, self._limits))

    def in_flight(self, engine: Engine) -> int:
        """Spare episodes use the engine while others wait for commands. Each holds a repository in memory."""
        return self._stage.episodes_at_once or min(engine.concurrency + SPARE_EPISODES, MOST_EPISODES)

    def batches(self, missing: Sequence[Draw]) -> Iterator[list[Draw]]:
        return ([draw] for draw in missing)

    async def compute(self, engine: Engine, batch: Sequence[Draw]) -> None:
        (draw,) = batch
        async with self._environment.session(self._tasks[draw.prompt.task_id]) as session:
            episode = await run_episode(
                messages=draw.prompt.messages,
                stage=self._stage,
                sampling=draw.sampling,
                seed=draw.seed,
                engine=engine,
                renderer=self._renderer,
                session=session,
            )
        await self.rows.put(engine, draw, episode)

    def missing(self, draws: Sequence[Draw]) -> list[Draw]:
        return self.rows.missing(draws)

    def samples(self, draws: Sequence[Draw]) -> Iterator[Sample]:
        stored = self.rows.get(draws)
        for draw in draws:
            episode = stored[draw.key]
            replies = [turn.content for turn in episode.turns if turn.role == "assistant"]
            masks = [segment.loss_mask for segment in episode.segments]
            written = sum(map(sum, masks))
            yield draw.sample(
                self._fingerprint,
                text=replies[-1] if replies else "",
                finish_reason=episode.stop_reason,
                prompt_tokens=sum(map(len, masks)) - written,
                completion_tokens=written,
                turns=episode.turns,
                segments=episode.segments,
                answer=episode.answer,
            )
