"""What identifies one sample: its cache key and its seed. Stored caches depend on both never changing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rollmill.core.config.stages import Stage
from rollmill.core.generation import Sampling
from rollmill.core.ids import digest, number
from rollmill.core.records import Prompt, Sample, slot
from rollmill.prompts.replies import open_thought

# Below 2**31 with room for every index, as some servers keep a seed in 32 bits.
SEED_RANGE = 2**31 - 2**16


@dataclass(frozen=True, slots=True)
class WantedSample:
    """One sample that the tree needs."""

    prompt: Prompt
    index: int
    sampling: Sampling
    seed: int
    key: str
    extra: bool
    former_keys: tuple[str, ...] = ()  # under which earlier releases filed it

    @property
    def slot(self) -> str:
        return slot(self.prompt.group_id, self.index)

    def sample(self, model: str, **outcome: object) -> Sample:
        prompt = self.prompt
        sample = Sample(
            task_id=prompt.task_id,
            stage=prompt.stage,
            group_id=prompt.group_id,
            sample_id=self.slot,
            index=self.index,
            temperature=self.sampling.temperature,
            model=model,
            cache_key=self.key,
            extra=self.extra,
            open_thought=open_thought(prompt.text),
            **outcome,  # type: ignore[arg-type]
        )
        # The key holds the weights, the settings and the seed, but an engine may answer one key in two ways.
        turns = [(turn.role, turn.content) for turn in sample.turns or ()]
        mark = digest(self.key, sample.text, sample.finish_reason, turns, sample.answer)
        return replace(sample, sample_id=f"{self.slot}-{mark[:10]}")


def draws_of(
    prompts: Iterable[Prompt], stage: Stage, *, stops: tuple[str, ...], model: str, seed: int
) -> Iterator[WantedSample]:
    """Keys leave out `k`, the stage's name, the shard and the parent, so changing those reuses every row."""
    samplings = [stage.sampling(index, stops) for index in range(len(stage.temperatures))]
    settings = [digest(model, sampling) for sampling in samplings]
    for prompt in prompts:
        subject = digest(prompt.task_id, prompt.text)
        # A retry with the seeds of the stage above would only replay it.
        luck = (seed, "repeat", prompt.repeat) if prompt.repeat else seed
        first_seed = number(luck, subject) % SEED_RANGE
        for index in sorted(prompt.indices):
            turn = index % len(samplings)
            # Greedy decoding has one outcome, so all its indices and seeds are one row.
            chance = (luck, index) if samplings[turn].temperature else None
            key = digest(subject, settings[turn], chance)
            yield WantedSample(prompt, index, samplings[turn], first_seed + index, key, index >= stage.k)
