"""The answer in words, claiming no more than the intervals allow."""

from collections.abc import Iterator, Sequence

from rollmill.core.task import TRAIN_SPLIT
from rollmill.report.figures import Comparison, Difference, Headline, SplitAudit, Summary, TreeFigures
from rollmill.report.wording import counted, decoding, percent, points, round_label

_TITLES = {
    "better": "{subject} helped.",
    "worse": "{subject} made it worse.",
    "no_gain": "{subject} brought no gain.",
    "cannot_tell": "This run cannot tell whether {subject} helped.",
}
_BETWEEN_ARMS = {
    "better": "Arm {arm} beat {other}",
    "worse": "Arm {other} beat {arm}",
    "no_gain": "Arm {arm} did no better than {other}",
    "cannot_tell": "This run cannot tell arm {arm} from {other}",
}


def headline(
    trees: Sequence[TreeFigures], comparisons: Sequence[Comparison], audit: Sequence[SplitAudit]
) -> Headline:
    """It is about the first held-out split that ran, decoded greedily where that was done."""
    ran = [tree for tree in trees if tree.scores]
    if not ran:
        excluded = sum(split.tasks - split.runnable for split in audit)
        cause = f"The audit excluded {excluded:,} of {counted(sum(split.tasks for split in audit), 'task')}."
        idle = ["No stage takes the family of the others."] if any(split.runnable for split in audit) else []
        return Headline(finding="nothing_ran", title="No task could run.", details=[cause, *idle], tree=None)
    held_out = [tree for tree in ran if tree.split != TRAIN_SPLIT]
    if not held_out:
        caveat = "No held-out task ran, so this says nothing about new questions or whether training helps."
        title, details = _accuracy(ran[-1])
        return Headline(finding="no_held_out", title=title, details=[details, caveat], tree=ran[-1].tree)
    split, greedy = held_out[0].split, any(tree.greedy for tree in held_out)
    series = [tree for tree in held_out if (tree.split, tree.greedy) == (split, greedy)]
    if len(series) == 1:
        caveat = "There is one round, so there is nothing to compare it with."
        title, details = _accuracy(series[0])
        return Headline(finding="single_round", title=title, details=[details, caveat], tree=series[0].tree)
    return _last_round(series, [each for each in comparisons if (each.split, each.greedy) == (split, greedy)])


def gains_in_words(summary: Summary) -> Iterator[str]:
    """What each later stage added, in the round and split that the headline is about."""
    about = [(tree.round, tree.split) for tree in summary.trees if tree.tree == summary.headline.tree]
    for tree in summary.trees:
        for stage in tree.stages:
            if stage.gain and (tree.round, tree.split) in about:
                yield f"In {tree.tree}, {stage.stage} changed the accuracy by {change_in_words(stage.gain)}."


def _accuracy(tree: TreeFigures) -> tuple[str, str]:
    assert tree.scores and tree.interval
    low, high = map(percent, tree.interval)
    return (
        f"Accuracy on {tree.split} is {percent(tree.scores.accuracy)}.",
        f"The 95% interval is {low} to {high}, from {decoding(tree.greedy)} answers "
        f"to {counted(tree.scores.tasks, 'task')}.",
    )


def _last_round(series: Sequence[TreeFigures], comparisons: Sequence[Comparison]) -> Headline:
    last = series[-1]
    stem = last.round.partition("-")[0]
    final = [each for each in comparisons if each.round.partition("-")[0] == stem]
    steps = [each for each in final if each.kind == "previous"]
    subject = "the warm start" if stem == "round0" else round_label(stem)
    agreed = len({step.finding for step in steps}) == 1
    title = _TITLES[steps[0].finding] if agreed else "Whether {subject} helped depends on the arm."
    if not agreed and all(step.finding in ("no_gain", "cannot_tell") for step in steps):
        title = "No arm of {subject} shows a gain."
    elif not agreed and any(step.finding == "cannot_tell" for step in steps):
        decided = [step for step in steps if step.finding in ("better", "worse")]
        title = " ".join(_capital(_TITLES[s.finding].format(subject=round_label(s.round))) for s in decided)
    accuracy = {tree.round: tree.scores.accuracy for tree in series if tree.scores}
    details = [
        f"{decoding(last.greedy).capitalize()} accuracy on {last.split} went from "
        f"{percent(accuracy[step.against])} to {percent(accuracy[step.round])}"
        f"{' in arm ' + _arm(step.round) if _arm(step.round) else ''}: {change_in_words(step)}."
        for step in steps
    ]
    for each in final:
        if each.kind == "arms":
            arm, other = _arm(each.round), _arm(each.against)
            claim = _BETWEEN_ARMS[each.finding].format(arm=arm, other=other)
            details.append(f"{claim}: {arm} minus {other} is {change_in_words(each)}.")
    details.append(f"{power_in_words(steps)} Each round was trained with one seed.")
    return Headline(
        finding=steps[0].finding if agreed else "mixed",
        title=_capital(title.format(subject=subject)),
        details=details,
        tree=last.tree,
    )


def change_in_words(comparison: Difference) -> str:
    if not comparison.improved and not comparison.worsened:
        return "0.0 points, as no task's score changed"
    low, high = map(points, comparison.interval)
    doubt = comparison.finding == "cannot_tell" and comparison.interval[0] * comparison.interval[1] > 0
    caveat = f", but chance could explain it (p = {comparison.p_value:.2f})" if doubt else ""
    return f"{points(comparison.difference)} points (95% interval {low} to {high}){caveat}"


def power_in_words(steps: Sequence[Difference]) -> str:
    tasks, sizes = counted(steps[0].tasks, "task"), [step.detectable for step in steps if step.detectable]
    if len(sizes) < len(steps):
        return f"With {tasks}, no difference could be detected reliably."
    return f"With {tasks}, the smallest difference it would reliably detect is {100 * max(sizes):.1f} points."


def _arm(round_name: str) -> str:
    return round_name.partition("-")[2]


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
