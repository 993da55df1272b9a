"""The rounds and trees that a configuration asks for, and the settings and weights of each."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from rollmill.core.config import Config
from rollmill.core.config.models import LORA_RANKS
from rollmill.core.config.references import ancestors, descendants, drawn_for
from rollmill.core.config.stages import PairSet, Stage
from rollmill.core.config.training import Recipe
from rollmill.core.task import TRAIN_SPLIT


@dataclass(frozen=True)
class Round:
    """One set of weights. Index -1 is the untrained models before a warm start."""

    index: int
    arm: str | None = None  # arms and seeds part after round 0
    seed: int | None = None  # one of `train_seeds`

    @property
    def name(self) -> str:
        if self.index < 0:
            return "base"
        name = f"round{self.index}-{self.arm}" if self.arm else f"round{self.index}"
        return name if self.seed is None else f"{name}.seed{self.seed}"

    @classmethod
    def named(cls, name: str) -> "Round":
        pooled, _, seed = name.partition(".seed")
        index, _, arm = pooled.removeprefix("round").partition("-")
        return cls(-1 if name == "base" else int(index), arm or None, int(seed) if seed else None)

    @property
    def pooled(self) -> "Round":
        """Stands for this round and arm under every seed."""
        return replace(self, seed=None)

    @property
    def previous(self) -> "Round":
        return replace(self, index=self.index - 1) if self.index > 1 else Round(self.index - 1)


@dataclass(frozen=True)
class RolloutSet:
    """The rollouts of one round on one split."""

    round: Round
    split: str
    greedy: bool = False

    @property
    def name(self) -> str:
        return f"{self.round.name}/{self.split}{'.greedy' if self.greedy else ''}"

    @property
    def pooled(self) -> "RolloutSet":
        return replace(self, round=self.round.pooled)


@dataclass(frozen=True)
class Plan:
    config: Config

    @cached_property
    def rounds(self) -> list[Round]:
        arms: list[str | None] = [*self.config.arms] or [None]
        seeds: list[int | None] = [*self.config.train_seeds] or [None]
        later = [Round(*each) for each in product(range(1, self.config.rounds), arms, seeds)]
        return [*([Round(-1)] if self.config.warm_start else []), Round(0), *later]

    @cached_property
    def trees(self) -> list[RolloutSet]:
        evaluation = self.config.evaluation
        greedy = evaluation.greedy
        if greedy is None:
            greedy = (len(self.rounds) > 1 and not self.config.selectors) or not evaluation.sampled
        trees = []
        for round_ in self.rounds:
            for split in self.config.splits:
                held_out = split != TRAIN_SPLIT
                if evaluation.sampled if held_out else self._samples_train(round_):
                    trees.append(RolloutSet(round_, split))
                if held_out and greedy:
                    trees.append(RolloutSet(round_, split, greedy=True))
        return trees

    @property
    def train_trees(self) -> list[RolloutSet]:
        """The trees that exports are made from."""
        return [tree for tree in self.trees if tree.split == TRAIN_SPLIT]

    def round(self, name: str) -> Round:
        return {round_.name: round_ for round_ in self.rounds}[name]

    def tree(self, name: str) -> RolloutSet:
        return {tree.name: tree for tree in self.trees}[name]

    def stage(self, tree: RolloutSet, name: str) -> Stage:
        """The stage with the sampling settings that hold in this tree."""
        stage, evaluation = self.config.stage(name), self.config.evaluation
        if tree.split == TRAIN_SPLIT:
            return stage
        stage = stage.model_copy(update={"max_k": None})  # stopping at a success would bias the scores
        if tree.greedy:
            return stage.model_copy(update={"k": 1, "temperature": 0.0, "top_p": 1.0, "top_k": 0})
        changes = {"temperature": evaluation.temperature, "top_p": evaluation.top_p}
        if not ancestors(self.config, stage):
            changes["k"] = evaluation.k
        return stage.model_copy(update={key: value for key, value in changes.items() if value is not None})

    def asking_for_more(self, tree: RolloutSet, names: Collection[str]) -> list[PairSet]:
        """The pair sets that can make one of these stages draw more than `k` in this tree."""
        pair_sets = self.config.pairs if tree.split == TRAIN_SPLIT else ()
        return [
            each for each in pair_sets if any(stage.name in names for stage in drawn_for(self.config, each))
        ]

    def grown_for(self, tree: RolloutSet, names: Sequence[str]) -> list[Stage]:
        """These stages and, if a value decides how much they draw, the stages below that give it."""
        wanted = set(names)
        if any(each.signal == "value" for each in self.asking_for_more(tree, names)):
            wanted |= {
                below.name for name in names for below in descendants(self.config, self.config.stage(name))
            }
        return [self.stage(tree, stage.name) for stage in self.config.stages if stage.name in wanted]

    def trained_rank(self, round_: Round, stage: Stage) -> int | None:
        """The rank of an adapter that holds all of its training so far. None if none can be served."""
        if (trained := self.trained_for(round_, stage.name)) is None:
            return 0
        recipe, before = self.recipes(trained)[stage.name], self.trained_rank(trained.previous, stage)
        if before is None or recipe.command or recipe.weights == "full":
            return None
        rank = before + recipe.lora_rank
        return rank if rank <= LORA_RANKS[-1] and self.config.models[stage.model].applies_adapters else None

    def recipes(self, round_: Round) -> dict[str, Recipe]:
        """The training, by stage, that turns the previous round's weights into this one's."""
        if round_.index < 0:
            return {}
        if round_.index == 0:
            return self.config.warm_start
        return self.config.train | (self.config.arms[round_.arm] if round_.arm else {})

    def training_seed(self, round_: Round) -> int:
        return self.config.seed if round_.seed is None else round_.seed

    def trained_for(self, round_: Round, stage: str) -> Round | None:
        """The latest round up to this one for which the stage got new weights."""
        while round_.index >= 0:
            if stage in self.recipes(round_):
                return round_
            round_ = round_.previous
        return None

    def _samples_train(self, round_: Round) -> bool:
        return 0 <= round_.index < max(self.config.rounds - 1, 1)
