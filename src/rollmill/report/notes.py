"""Warnings that a run's own figures give, each with the setting that helps."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.records import UNFINISHED_THOUGHT
from rollmill.report.figures import TreeFigures
from rollmill.report.wording import counted, share

MANY_UNFINISHED = 0.05


def notes(config: Config, trees: Sequence[TreeFigures]) -> Iterator[str]:
    for stage in config.stages:
        yield from _flagged(stage, trees)
    for rules in config.pairs:
        own = [each for tree in trees for each in tree.pair_sets if each.pair_set == rules.name]
        if 0 < (pairs := sum(each.pairs for each in own)) == sum(each.cross_prompt for each in own):
            yield (
                f"All of '{rules.name}' ({counted(pairs, 'pair')}) is cross-prompt: each rejected reply was "
                f"written for another prompt than the one it is exported with. Raise `k` of '{rules.stage}' "
                "for pairs that share their prompt."
            )


def _flagged(stage: Stage, trees: Sequence[TreeFigures]) -> Iterator[str]:
    own = [each for tree in trees for each in tree.stages if each.stage == stage.name]
    samples = sum(each.samples for each in own)
    flags = sum((Counter(each.flags) for each in own), Counter[str]())
    if (unfinished := flags.pop(UNFINISHED_THOUGHT, 0)) > MANY_UNFINISHED * samples:
        yield (
            f"{unfinished:,} of {samples:,} replies of '{stage.name}' ({share(unfinished, samples)}) ended "
            f"inside their reasoning, and a thought is never read as an answer. Raise its `max_tokens`, "
            f"which is {stage.max_tokens:,}."
        )
    for flag, count in flags.items():
        yield (
            f"'{stage.name}' has {counted(count, 'sample')} flagged `{flag}`. A flagged sample is never a "
            "pair's chosen side or an SFT row."
        )
