"""What a run found, in words that claim no more than its intervals allow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from rollmill.core.plan import Round
from rollmill.core.task import TRAIN_SPLIT
from rollmill.report.figures import (
    Comparison,
    Difference,
    Headline,
    RewardScale,
    SplitAudit,
    Summary,
    TreeFigures,
)
from rollmill.report.statistics import FALSE_FINDINGS, swapped
from rollmill.report.wording import capital, counted, decoding, figure, percent, points, round_label

_TITLES = {
    "better": "{subject} helped.",
    "worse": "{subject} made it worse.",
    "no_gain": "{subject} brought no gain.",
    "cannot_tell": "This run cannot tell whether {subject} helped.",
}
_BETWEEN_ARMS = {
    "better": "arm {arm} beat {other} by {change}",
    "no_gain": "arm {arm} did no better than {other}, at {change}",
    "cannot_tell": "this run cannot tell arm {arm} from {other}, at {change}",
}


def headline(
    trees: Sequence[TreeFigures],
    comparisons: Sequence[Comparison],
    audit: Sequence[SplitAudit],
    scale: RewardScale | None = None,
) -> Headline:
    if not (ran := [tree for tree in trees if tree.scores]):
        excluded = sum(split.tasks - split.runnable for split in audit)
        cause = f"The audit excluded {excluded:,} of {counted(sum(split.tasks for split in audit), 'task')}."
        idle = ["No stage takes the family of the others."] if any(split.runnable for split in audit) else []
        return Headline(finding="nothing_ran", title="No task could run.", details=[cause, *idle], tree=None)
    if not (series := _series(trees)):
        caveat = "No held-out task ran, so this says nothing about new questions or whether training helps."
        title, details = _level(ran[-1], scale)
        return Headline(finding="no_held_out", title=title, details=[details, caveat], tree=ran[-1].tree)
    if len(series) == 1:
        caveat = "There is one round, so there is nothing to compare it with."
        title, details = _level(series[0], scale)
        return Headline(finding="single_round", title=title, details=[details, caveat], tree=series[0].tree)
    return _last_round(series, _final(series, comparisons), scale)


def main_comparisons(trees: Sequence[TreeFigures], comparisons: Sequence[Comparison]) -> list[Comparison]:
    """What the run is for: its last round's arms against each other, or that round against the one before."""
    final = _final(_series(trees), comparisons)
    return _of_kind(final, "arms") or _of_kind(final, "previous")


def _series(trees: Sequence[TreeFigures]) -> list[TreeFigures]:
    """The trees of the first held-out split that ran, decoded greedily where that was done."""
    held_out = [tree for tree in trees if tree.scores and tree.split != TRAIN_SPLIT]
    greedy = any(tree.greedy for tree in held_out)
    return [tree for tree in held_out if (tree.split, tree.greedy) == (held_out[0].split, greedy)]


def _final(series: Sequence[TreeFigures], comparisons: Sequence[Comparison]) -> list[Comparison]:
    last = [(Round.named(tree.round).index, tree.split, tree.greedy) for tree in series[-1:]]
    return [each for each in comparisons if (Round.named(each.round).index, each.split, each.greedy) in last]


def _of_kind(comparisons: Sequence[Comparison], kind: str) -> list[Comparison]:
    return [each for each in comparisons if each.kind == kind]


def gains_in_words(summary: Summary) -> Iterator[str]:
    """What each later stage added, in the round and split that the headline is about."""
    about = [(tree.round, tree.split) for tree in summary.trees if tree.tree == summary.headline.tree]
    measure = "reward" if summary.scale else "accuracy"
    for tree in summary.trees:
        for stage in tree.stages:
            if stage.gain and (tree.round, tree.split) in about:
                yield f"In {tree.tree}, {stage.stage} changed the {measure} by {change_in_words(stage.gain)}."


def _level(tree: TreeFigures, scale: RewardScale | None) -> tuple[str, str]:
    assert tree.scores and tree.interval
    source = f"from {decoding(tree.greedy)} answers to {counted(tree.scores.tasks, 'task')}"
    if scale:
        return f"The mean reward on {tree.split} is {figure(tree.scores.reward)}.", f"It comes {source}."
    low, high = map(percent, tree.interval)
    return (
        f"Accuracy on {tree.split} is {percent(tree.scores.accuracy)}.",
        f"The 95% interval is {low} to {high}, {source}.",
    )


def _last_round(
    series: Sequence[TreeFigures], final: Sequence[Comparison], scale: RewardScale | None
) -> Headline:
    last, steps, arms = series[-1], _of_kind(final, "previous"), _of_kind(final, "arms")
    levels: dict[str, dict[int | None, float]] = {}
    for tree in series:
        assert tree.scores
        own = levels.setdefault(Round.named(tree.round).pooled.name, {})
        own[tree.seed] = tree.scores.reward if scale else tree.scores.accuracy
    shown = figure if scale else percent
    details = [
        f"{decoding(last.greedy).capitalize()} {'reward' if scale else 'accuracy'} on {last.split} went from "
        f"{level_in_words(levels[step.against], shown)} to {level_in_words(levels[step.round], shown)}"
        f"{f' in arm {arm}' if (arm := _arm(step.round)) else ''}: {change_in_words(step)}."
        for step in steps
    ]
    if (seeds := len(steps[0].by_seed)) > 1 and arms:
        best = max((step.round for step in steps), key=lambda name: fmean(levels[name].values()))
        deciding = [each for each in (*arms, *map(swapped, arms)) if each.round == best]
        title = f"Over {seeds} seeds, {_ranking(deciding) if deciding[1:] else _verdict(deciding[0])}."
        arms = arms if deciding[1:] else []
        last = next(tree for tree in series if Round.named(tree.round).pooled.name == best)
    else:
        deciding, title = steps, _steps_title(steps)
    details += [f"{capital(_verdict(each))}." for each in arms]
    lone = " Each round was trained with one seed, so the intervals leave out its luck." * (seeds < 2)
    return Headline(
        finding=deciding[0].finding if len({each.finding for each in deciding}) == 1 else "mixed",
        title=title,
        details=[*details, power_in_words(deciding) + lone],
        tree=last.tree,
    )


def _steps_title(steps: Sequence[Comparison]) -> str:
    index, findings = Round.named(steps[0].round).index, {step.finding for step in steps}
    subject = f"round {index}" if index else "the warm start"
    if len(findings) == 1:
        return capital(_TITLES[steps[0].finding].format(subject=subject))
    if findings == {"no_gain", "cannot_tell"}:
        return f"No arm of {subject} shows a gain."
    if "cannot_tell" not in findings:
        return f"Whether {subject} helped depends on the arm."
    decided = [step for step in steps if step.finding in ("better", "worse")]
    return " ".join(
        capital(_TITLES[each.finding].format(subject=round_label(each.round))) for each in decided
    )


def _ranking(of_the_best: Sequence[Comparison]) -> str:
    """Without figures, which for several rivals would not fit a title."""
    beaten = " and ".join(str(_arm(each.against)) for each in of_the_best if each.finding == "better")
    level = " or ".join(str(_arm(each.against)) for each in of_the_best if each.finding != "better")
    best = f"arm {_arm(of_the_best[0].round)}"
    if not beaten:
        return f"this run cannot tell {best}, which scored highest, from {level}"
    return f"{best} beat {beaten}" + (f", and this run cannot tell it from {level}" if level else "")


def _verdict(comparison: Comparison) -> str:
    if comparison.finding == "worse":
        comparison = swapped(comparison)
    words = _BETWEEN_ARMS[comparison.finding]
    return words.format(
        arm=_arm(comparison.round), other=_arm(comparison.against), change=change_in_words(comparison)
    )


def _arm(round_name: str) -> str | None:
    return Round.named(round_name).arm


def level_in_words(by_seed: Mapping[int | None, float], shown: Callable[[float], str] = percent) -> str:
    each = ", ".join(f"seed {seed}: {shown(level)}" for seed, level in by_seed.items())
    return shown(fmean(by_seed.values())) + (f" ({each})" if len(by_seed) > 1 else "")


def change_in_words(comparison: Difference) -> str:
    if not comparison.improved and not comparison.worsened:
        return "0.0 points, as no task's score changed"
    low, high = map(points, comparison.interval)
    change = f"{points(comparison.difference)} points (95% interval {low} to {high})"
    if comparison.finding != "cannot_tell" or comparison.interval[0] * comparison.interval[1] <= 0:
        return change
    if comparison.p_value < FALSE_FINDINGS and isinstance(comparison, Comparison):
        adjusted = comparison.adjusted_p_value
        return f"{change}, but among this many comparisons chance could explain it (p = {adjusted:.2f})"
    return f"{change}, but chance could explain it (p = {comparison.p_value:.2f})"


def power_in_words(steps: Sequence[Difference]) -> str:
    tasks, sizes = counted(steps[0].tasks, "task"), [step.detectable for step in steps if step.detectable]
    if len(sizes) < len(steps):
        return f"With {tasks}, no difference could be detected reliably."
    return f"With {tasks}, the smallest difference it would reliably detect is {100 * max(sizes):.1f} points."
