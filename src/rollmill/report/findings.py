"""A run's figures in words: the headline, the notes to read before trusting it, and the bills.

They claim no more than the intervals allow, and each note names the setting that helps.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.references import descendants
from rollmill.core.config.stages import PairSet, Stage
from rollmill.core.records import UNFINISHED_THOUGHT
from rollmill.core.task import TRAIN_SPLIT
from rollmill.engines.fetching import server_fingerprint
from rollmill.engines.server.meter import account_file, read_account
from rollmill.exports.paths import no_token_ids, opening_stages
from rollmill.report.figures import (
    Bill,
    Comparison,
    Difference,
    Headline,
    PairFigures,
    RewardScale,
    SplitAudit,
    Summary,
    TreeFigures,
)
from rollmill.report.wording import capital, counted, decoding, figure, percent, points, round_label, share
from rollmill.store.atomic import read_jsonl
from rollmill.store.layout import Layout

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
MANY_UNFINISHED, MANY_CUT_OFF = 0.05, 0.25


def headline(
    trees: Sequence[TreeFigures],
    comparisons: Sequence[Comparison],
    audit: Sequence[SplitAudit],
    scale: RewardScale | None = None,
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
        title, details = _level(ran[-1], scale)
        return Headline(finding="no_held_out", title=title, details=[details, caveat], tree=ran[-1].tree)
    split, greedy = held_out[0].split, any(tree.greedy for tree in held_out)
    series = [tree for tree in held_out if (tree.split, tree.greedy) == (split, greedy)]
    if len(series) == 1:
        caveat = "There is one round, so there is nothing to compare it with."
        title, details = _level(series[0], scale)
        return Headline(finding="single_round", title=title, details=[details, caveat], tree=series[0].tree)
    own = [each for each in comparisons if (each.split, each.greedy) == (split, greedy)]
    return _last_round(series, own, scale)


def cache_in_words(summary: Summary) -> Iterator[str]:
    """Nothing unless a server has reported cached tokens."""
    read, cached = defaultdict[str, int](int), defaultdict[str, float](float)
    for stage in (each for tree in summary.trees for each in tree.stages):
        if stage.cached_share:
            read[stage.stage] += stage.prompt_tokens
            cached[stage.stage] += stage.prompt_tokens * stage.cached_share
    if shares := ", ".join(f"{name} {percent(cached[name] / tokens)}" for name, tokens in read.items()):
        yield f"Prompt tokens that the server had cached: {shares}."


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
    series: Sequence[TreeFigures], comparisons: Sequence[Comparison], scale: RewardScale | None
) -> Headline:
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
        title = " ".join(capital(_TITLES[s.finding].format(subject=round_label(s.round))) for s in decided)
    level = {
        tree.round: figure(tree.scores.reward) if scale else percent(tree.scores.accuracy)
        for tree in series
        if tree.scores
    }
    details = [
        f"{decoding(last.greedy).capitalize()} {'reward' if scale else 'accuracy'} on {last.split} went from "
        f"{level[step.against]} to {level[step.round]}"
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
        title=capital(title.format(subject=subject)),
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


def notes(config: Config, trees: Sequence[TreeFigures], scale: RewardScale | None) -> Iterator[str]:
    yield from _unused_replies(Layout(config.output).unused_replies)
    scores = [tree.scores for tree in trees if tree.scores]
    if scale:
        yield _without_verdicts(scale)
    elif scores and not any(each.oracle for each in scores):
        yield (
            "No final answer was right. Read a few with `rollmill show`, to tell a fault in a prompt or in "
            "the gold answers from a model that is too weak."
        )
    for stage in config.stages:
        yield from _flagged(stage, trees)
    for tree in trees:
        yield from _selectors(tree)
    for rules in config.pairs:
        for tree in trees:
            figures = next((each for each in tree.pair_sets if each.pair_set == rules.name), None)
            if figures and figures.evidence and figures.groups:
                prefix = f"In {round_label(tree.round)}: " if config.rounds > 2 else ""
                yield prefix + _evidence(config, rules, figures)
        own = [each for tree in trees for each in tree.pair_sets if each.pair_set == rules.name]
        if 0 < (pairs := sum(each.pairs for each in own)) == sum(each.cross_prompt for each in own):
            yield (
                f"All of '{rules.name}' ({counted(pairs, 'pair')}) is cross-prompt: each rejected reply was "
                f"written for another prompt than the one it is exported with. Raise `k` of '{rules.stage}' "
                "for pairs that share their prompt."
            )


def _without_verdicts(scale: RewardScale) -> str:
    rows = (
        "Only answers with their stage's highest reward are SFT rows, though 1 or more is marked correct."
        if scale.highest > 1
        else "No answer reached 1, so none is marked correct or is an SFT row."
    )
    return (
        f"Rewards run from {scale.lowest:g} to {scale.highest:g} and `score` does not say what is correct, "
        f"so the figures are of the reward, and a point is {scale.span / 100:.3g} of it. {rows} To decide "
        'that yourself, return {"reward": ..., "correct": ...}.'
    )


def partial_credit_in_words(count: int) -> str:
    return (
        f"Only a reward of 1 counts as correct, in the accuracy and for SFT rows, and "
        f"{counted(count, 'answer')} earned a part of that. "
        'If less can be correct, have `score` return {"reward": ..., "correct": ...}.'
    )


def _unused_replies(path: Path) -> Iterator[str]:
    if path.exists():
        kinds = Counter(row["kind"] for row in read_jsonl(path))
        yield (
            f"The replay left out {counted(kinds['no_task'], 'sample')} with no task and "
            f"{counted(kinds['failed_request'], 'failed request')}. {path} lists them."
        )


def _selectors(tree: TreeFigures) -> Iterator[str]:
    for each in tree.selectors:
        if each.fallbacks:
            yield (
                f"In {tree.tree}, {each.fallbacks:,} of {counted(each.matches, 'choice')} by '{each.stage}' "
                "could not be read, and went to the vote. A reply's last number must be a candidate's."
            )
        if each.favoured:
            place, read = each.positions[each.favoured - 1], each.matches - each.fallbacks
            yield (
                f"In {tree.tree}, '{each.stage}' favours position {place.position}: it chose that "
                f"{place.chosen:,} times in {read:,}, where no bias would give about {place.expected:,.0f}. "
                "Its exported rows have the right answer in every position equally often, so train on those."
            )


def _evidence(config: Config, rules: PairSet, figures: PairFigures) -> str:
    stage = config.stage(rules.stage)
    last = next((each for each in reversed(descendants(config, stage)) if each.output == "answer"), stage)
    these = "critiques" if stage.output == "critique" else f"answers of '{stage.name}'"
    pairs, chance = (
        f"the {counted(figures.pairs, 'pair')} of '{rules.name}'",
        round(figures.chance_pairs or 0),
    )
    if figures.withheld:
        return f"Luck alone may have given {pairs}, so its export is empty. More tasks may show an effect."
    if not figures.pairs:
        return (
            f"'{rules.name}' has no pairs, as no group of {these} held one that could be chosen over another."
        )
    if figures.evidence == "found":
        return (
            f"The {last.name} does better after some {these} than after others. Chance alone would give "
            f"about {chance:,} of {pairs}."
        )
    if rules.confidence or figures.pairs > 2 * chance:
        return f"Chance alone would give about {chance:,} of {pairs}."
    return (
        f"The {last.name} does no better after some {these} than after others, as far as this run can tell. "
        f"With `confidence: 0`, chance alone would give about {chance:,} in place of {pairs}."
    )


def _flagged(stage: Stage, trees: Sequence[TreeFigures]) -> Iterator[str]:
    own = [each for tree in trees for each in tree.stages if each.stage == stage.name]
    samples = sum(each.samples for each in own)
    flags = sum((Counter(each.flags) for each in own), Counter[str]())
    cut = sum(each.finish_reasons.get("length", 0) for each in own)
    if (unfinished := flags.pop(UNFINISHED_THOUGHT, 0)) > MANY_UNFINISHED * samples:
        yield (
            f"{unfinished:,} of {samples:,} replies of '{stage.name}' ({share(unfinished, samples)}) ended "
            f"inside their reasoning, and a thought is never read as an answer. If they were cut off, raise "
            f"its `max_tokens`, which is {stage.max_tokens:,}."
        )
    elif cut > MANY_CUT_OFF * samples and not stage.many_turn:
        yield (
            f"{cut:,} of {samples:,} replies of '{stage.name}' ({share(cut, samples)}) were cut off. Raise "
            f"its `max_tokens`, which is {stage.max_tokens:,}, or ask for a shorter reply."
        )
    if mistakes := sum((Counter(each.tool_mistakes) for each in own), Counter[str]()):
        kinds = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in mistakes.most_common())
        yield f"In {counted(samples, 'episode')}, '{stage.name}' made mistakes in calling tools: {kinds}."
    for flag, count in flags.items():
        yield (
            f"'{stage.name}' has {counted(count, 'sample')} flagged `{flag}`. A flagged sample is never a "
            "pair's chosen side or an SFT row."
        )


def bills(config: Config) -> list[Bill]:
    """Names for one and the same model share an account, which is listed under the first."""
    found: dict[str, Bill] = {}
    sampled = [stage.model for stage in config.stages]
    for name in dict.fromkeys([*sampled, *config.models]):
        if (model := config.models[name]).is_chat and (key := server_fingerprint(model)) not in found:
            account = read_account(account_file(Layout(config.output).spending, key))
            if name not in sampled and not account.requests:  # no environment has asked it
                continue
            found[key] = Bill(
                model=name,
                requests=account.requests,
                input_tokens=account.input_tokens,
                output_tokens=account.output_tokens,
                uncounted=account.uncounted,
                cost=account.cost(model.price) if model.price else None,
                dropped=sorted(account.dropped),
            )
    return list(found.values())


def same_account(billed: Model, other: Model) -> bool:
    return other.is_chat and server_fingerprint(other) == server_fingerprint(billed)


def chat_notes(config: Config, trees: Sequence[TreeFigures], billed: Sequence[Bill]) -> Iterator[str]:
    for bill in (each for each in billed if each.dropped):
        fields = ", ".join(f"`{field}`" for field in bill.dropped)
        yield f"The API of models.{bill.model} would not take {fields}, which its requests left out."
    for stage in config.stages:
        own = [each for tree in trees for each in tree.stages if each.stage == stage.name]
        if refused := sum(each.finish_reasons.get("content_filter", 0) for each in own):
            yield (
                f"A content filter refused {counted(refused, 'sample')} of '{stage.name}'. "
                "A refusal scores zero and is in no export."
            )
        if not (config.models[stage.model].is_chat and TRAIN_SPLIT in config.splits):
            continue
        is_usual = stage.many_turn or (stage.k > 1 and stage in opening_stages(config))
        lacking = ["groups"] * (is_usual and config.exports.groups is None)
        if lacking := lacking + ["rendered strings"] * config.exports.rendered:
            yield f"{no_token_ids(stage)} So it exports no {' or '.join(lacking)}."
