"""Groups for online RL: the workflow's loop, with a trainer's policy as the engine of one stage."""

import asyncio
import atexit
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from rollmill.core.config import Config
from rollmill.core.config.references import frozen_stages
from rollmill.core.config.stages import MOST_SAMPLES, PairSet, Stage
from rollmill.core.errors import InputError, TaskFault
from rollmill.core.ids import number
from rollmill.core.progress import say
from rollmill.core.records import Node, Prompt, slot
from rollmill.core.soundness import floored
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.engines.gpus import Lease
from rollmill.engines.pool import EnginePool, SharedEngine
from rollmill.engines.protocol import Storage
from rollmill.environments.graders import Graders
from rollmill.environments.loader import Environments
from rollmill.exports.rows import ExportRow, Group, RowSource, group_rows, template_column
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.ask import Asker
from rollmill.rollout.credit import CreditAssignment
from rollmill.rollout.draws import SEED_RANGE
from rollmill.rollout.extra_draws import SampleRequest
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.groups import groups_of
from rollmill.rollout.loop import Canaries, Level, grow
from rollmill.rollout.render import Brancher
from rollmill.rollout.sampler import Sampler, stage_cache
from rollmill.rollout.shard import first_of
from rollmill.rollout.tree import TaskTree
from rollmill.store.cache import RowCache
from rollmill.store.layout import Layout
from rollmill.training.frozen import Weights
from rollmill.training.policy import (
    CALLER,
    UNLIMITED,
    Caller,
    NoCache,
    Policy,
    PolicyEngine,
    PolicyError,
    end_ids,
)


def trained_rewards(rows: Sequence[ExportRow]) -> list[tuple[float, list[ExportRow]]]:
    """Each sample's rows, with the reward that gives their advantage in a trainer that takes its own mean."""
    samples = [list(own) for _, own in itertools.groupby(rows, itemgetter("sample_id"))]
    rewards = floored([own[0]["reward"] for own in samples], [own[0]["sound"] for own in samples])
    return list(zip(rewards, samples, strict=True))


def one_sequence(rows: Sequence[ExportRow]) -> tuple[list[int], list[int], list[int], list[float] | None]:
    """For a trainer that takes one for each episode: the prompt, and the rest with its mask and logprobs.

    It is drawn by the episode's own tokens, so that no turn is favoured.
    """
    row = rows[number(rows[-1]["token_ids"]) % len(rows)]
    # Earlier turns count as masked response, so that a limit on prompts need not hold a whole episode.
    start = min(each["loss_mask"].index(1) for each in (rows[0], row))
    ids, logprobs = row["token_ids"], row["logprobs"]
    return ids[:start], ids[start:], row["loss_mask"][start:], logprobs and logprobs[start:]


class PolicyGroups:
    """Its engines and workers start when they are first needed, and run on a thread of their own.

    So it serves any event loop, and a policy that blocks its own holds up no episode's commands.
    `lease` is that of the trainer's GPU, if the frozen models are to share it. `left_out` holds the groups
    of prompts that are not to be trained on.
    """

    def __init__(
        self,
        config: Config,
        stage: str,
        signal: str | None,
        tasks: Iterable[Task],
        weights: Weights,
        *,
        threads: int,
        lease: Lease | None = None,
        max_length: int | None = None,
        left_out: Container[str | None] = (),
    ) -> None:
        own = config.stage(stage)
        self._signal = signal or own.usual_signal
        self._stage = own.model_copy(
            update={"k": 1, "temperature": own.policy_temperature, "max_k": None, "paired_with": None}
        )
        self._config, self._weights, self._threads, self._lease = config, weights, threads, lease
        self._tasks = {
            task.task_id: task
            for task in tasks
            if task.split == TRAIN_SPLIT and task.trainable and own.applies_to(task.environment, task.family)
        }
        self.task_ids = list(self._tasks)
        self._max_length, self._left_out = max_length or UNLIMITED, left_out
        self._known_tokenizer: object = None
        self._visits = Counter[str]()
        self._running: _Running | None = None
        self._lock = threading.Lock()

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(
            self._config.models[self._stage.model], self._weights.of_stage(self._stage.name).folder
        )

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which a policy ends a reply."""
        return end_ids(self._renderer)

    def require_tokenizer(self, tokenizer: Any) -> None:
        """Under another vocabulary, a trainer would read our ids as nonsense and never know."""
        if tokenizer is not self._known_tokenizer:
            if not self._renderer.files.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
                raise InputError(
                    f"The trainer's tokenizer is not that of models.{self._stage.model}. "
                    "Name the same checkpoint in both."
                )
            self._known_tokenizer = tokenizer

    def for_trl(self) -> dict[str, Any]:
        """The keyword arguments of `GRPOTrainer` that give it tasks, rollouts and rewards."""
        from rollmill.training.grpo import trl_arguments

        return trl_arguments(self.task_ids, self.group, self.require_tokenizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the engines and the workers. Another group would start them again."""
        with self._lock:
            running, self._running = self._running, None
        atexit.unregister(self.close)
        if running:
            running.close()

    async def group(
        self,
        task_id: str,
        policy: Policy,
        n: int = 8,
        *,
        visit: int | None = None,
        max_response: int | None = None,
    ) -> list[ExportRow]:
        """`n` samples of one prompt, as rows of the groups export. Empty if the stage is skipped.

        `visit` picks the prompt, and the luck of the stages below. By default each call has a new one.
        `max_response` limits the tokens that follow the prompt, observations included.
        """
        if (task := self._tasks.get(task_id)) is None:
            raise InputError(
                f"'{task_id}' is not among the `task_ids` of '{self._stage.name}': "
                f"only trainable tasks of the `{TRAIN_SPLIT}` split are."
            )
        if not 1 <= n <= MOST_SAMPLES:
            raise InputError(f"A group has 1 to {MOST_SAMPLES:,} samples, and `n` is {n}.")
        caller = Caller(policy, asyncio.get_running_loop(), self._max_length)
        with self._lock:
            if visit is None:
                visit = self._visits[task_id]
                self._visits[task_id] += 1
            if self._running and self._running.has_failed and not self._running.callers:
                self._running.close()  # an engine that could not start, or died, gets another try
                self._running = None
            if not self._running:
                self._running = _Running(
                    self._config,
                    self._stage,
                    self._signal,
                    self._renderer,
                    self._weights,
                    self._threads,
                    self._lease,
                )
                atexit.register(self.close)
            running = self._running
            running.callers.append(caller)
        try:
            growing = running.group(task, caller, n, visit, max_response, self._left_out)
            with running.asker.running(growing) as rows:
                return await asyncio.wrap_future(rows)
        except Exception as failure:
            first = first_of(failure)
        finally:
            running.callers.remove(caller)
        if isinstance(first, PolicyError):
            raise first.__cause__ or first
        running.has_failed |= not isinstance(first, TaskFault)
        raise first


class _Running(ExitStack):
    """The levels of the tree, with their engines, caches and graders."""

    def __init__(
        self,
        config: Config,
        stage: Stage,
        signal: str,
        renderer: Renderer,
        weights: Weights,
        threads: int,
        lease: Lease | None,
    ) -> None:
        super().__init__()
        self._config, self._stage, self._renderer = config, stage, renderer
        self.callers, self.has_failed = list[Caller](), False
        self._overflowed = set[str]()
        self._rules = PairSet.model_validate(
            {"name": stage.name, "stage": stage.name, "signal": signal, "confidence": 0}
        )
        self._growing_above = defaultdict[str, asyncio.Lock](asyncio.Lock)
        layout, (above, below) = Layout(config.output), frozen_stages(config, stage, signal)
        pool = EnginePool(threads, Storage(config.cache_folder, layout.spending), beside=lease)
        caches: dict[Path, RowCache[Any]] = {}

        def log(name: str) -> Path:
            return layout.log(f"engine.online.{stage.name}.{name}")

        def level(each: Stage, renderer: Renderer, engine: SharedEngine, cache: RowCache[Any]) -> Level:
            environment = environments[each.environment]
            # A group's size is its caller's choice, so the sampler takes no index for an extra draw.
            unbounded = each.model_copy(update={"k": MOST_SAMPLES})
            return Level(
                each,
                Brancher(config, each, renderer, engine.files.fingerprint, environment).branch,
                Sampler(config, unbounded, renderer, environment, engine, cache, self.asker),
                stack.enter_context(closing(StageGrader(config, each, graders))),
            )

        def frozen(each: Stage) -> Level:
            if each.paired_with == stage.name:  # siblings would each meet other luck
                each = each.model_copy(update={"paired_with": None})
            model, files = config.models[each.model], weights.of_stage(each.name)
            engine = pool.engine(model, files, log(each.name), "online training", (model.sharing_key, None))
            cache = stage_cache(config, each, files.fingerprint)
            if cache.folder not in caches:
                caches[cache.folder] = stack.enter_context(cache)
            return level(each, Renderer(model, files.folder), engine, caches[cache.folder])

        with ExitStack() as stack:
            environments = stack.enter_context(Environments.of(config, threads))
            environments.setup = replace(environments.setup, names_mistakes=False)
            self.asker = Asker(config.models, weights.of_model, config.cache_folder, config.seed).using(
                pool, {name: log(f"ask.{name}") for name in environments.asked([*above, stage, *below])}
            )
            graders = stack.enter_context(Graders(environments, self.asker))
            policy = PolicyEngine(pool, config.models[stage.model], renderer)
            self._own = level(stage, renderer, policy, NoCache())
            self._above, self._below = list(map(frozen, above)), list(map(frozen, below))
            stack.enter_context(self.asker.in_background())
            self.push(stack.pop_all())

    async def group(
        self,
        task: Task,
        caller: Caller,
        n: int,
        visit: int,
        max_response: int | None,
        left_out: Container[str | None],
    ) -> list[ExportRow]:
        CALLER.set(caller)
        tree, config = TaskTree(task), self._config

        def one_prompt(tree: TaskTree, parents: Sequence[Node] | None) -> tuple[list[Node], list[Prompt]]:
            nodes, prompts = ([], []) if tree.matches else self._own.branch(tree, parents)
            if not (places := [node for node in nodes if node.sample_id and node.group_id not in left_out]):
                return [], []
            place = places[number(config.seed, task.task_id, visit) % len(places)]
            prompt = next(each for each in prompts if each.group_id == place.group_id)
            if max_response is not None:
                most = len(self._renderer.encode(prompt.text)) + max_response
                caller.most_tokens = min(caller.most_tokens, most)
            return [_sibling(place, index) for index in range(n)], [replace(prompt, indices=list(range(n)))]

        # Callers that each ask for one sample of a task must not each draw the stages above.
        async with self._growing_above[task.task_id]:
            await grow(tree, self._above, _no_more, Canaries())
        levels = [replace(self._own, branch=one_prompt), *self._below]
        await grow(tree, [_with_luck(each, visit) for each in levels], _no_more, Canaries())
        if any(grade.status == "gold_error" for grade in tree.grades.values()):
            raise InputError(
                f"The gold of task '{task.task_id}' has failed since the audit, so it has no reward."
            )
        overflowed = {each.stage for each in tree.samples.values() if each.finish_reason == "context"}
        for each in overflowed - self._overflowed:
            self._overflowed.add(each)
            say(f"Warning: '{each}' ran out of context on task '{task.task_id}', and may on others.")
        rows = list[ExportRow]()
        for scored in groups_of(CreditAssignment(tree), self._rules):
            group = Group(task, tree.prompts[scored[0].sample.group_id], scored)
            samples = (tree.with_tokens(each.sample) for each in scored)
            rows += group_rows(RowSource(config, None, self._stage), group, samples, self._renderer)
        return [row | template_column(config, self._stage) for row in rows]


def _sibling(node: Node, index: int) -> Node:
    path = f"s{index + 1}" if node.candidates else node.path.removesuffix("0") + str(index)
    return replace(node, path=path, sample_id=slot(node.group_id or "", index))


def _with_luck(level: Level, visit: int) -> Level:
    """With the same seeds at every visit, a policy could learn the luck of the stages below it."""

    def branch(tree: TaskTree, parents: Sequence[Node] | None) -> tuple[list[Node], list[Prompt]]:
        nodes, prompts = level.branch(tree, parents)
        return nodes, [replace(each, repeat=1 + number(each.repeat, visit) % SEED_RANGE) for each in prompts]

    return replace(level, branch=branch)


async def _no_more(tree: TaskTree) -> list[SampleRequest]:
    return []
