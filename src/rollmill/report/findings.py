"""The notes to read before trusting a run's figures, each with the setting that helps, and its bills."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.config.references import descendants
from rollmill.core.config.stages import PairSet, Stage
from rollmill.core.records import UNFINISHED_THOUGHT, before_curation
from rollmill.core.task import TRAIN_SPLIT
from rollmill.engines.fetching import server_fingerprint
from rollmill.engines.server.meter import account_file, read_account
from rollmill.exports.paths import no_token_ids, opening_stages
from rollmill.report.figures import (
    Bill,
    PairFigures,
    RewardScale,
    Summary,
    TreeFigures,
)
from rollmill.report.wording import counted, percent, round_label, share
from rollmill.store.atomic import read_jsonl
from rollmill.store.layout import Layout

MANY_UNFINISHED, MANY_CUT_OFF = 0.05, 0.25


def cache_in_words(summary: Summary) -> Iterator[str]:
    """Nothing unless a server has reported cached tokens."""
    read, cached = defaultdict[str, int](int), defaultdict[str, float](float)
    for stage in (each for tree in summary.trees for each in tree.stages):
        if stage.cached_share:
            read[stage.stage] += stage.prompt_tokens
            cached[stage.stage] += stage.prompt_tokens * stage.cached_share
    if shares := ", ".join(f"{name} {percent(cached[name] / tokens)}" for name, tokens in read.items()):
        yield f"Prompt tokens that the server had cached: {shares}."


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
            prefix = f"In {round_label(tree.round)}: " if config.rounds > 2 else ""
            if figures and (figures.filtered or figures.dropped):
                yield prefix + _curation(figures)
            if figures and figures.evidence and figures.groups:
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


def _curation(figures: PairFigures) -> str:
    steps = {
        "`where` left out {:,}": figures.filtered,
        "{:,} next best took their place": figures.substitutes,
        "corrections dropped {:,}": figures.dropped,
    }
    told = ", and ".join(step.format(count) for step, count in steps.items() if count)
    found = counted(before_curation(vars(figures)), "pair")
    return f"Of the {found} of '{figures.pair_set}', {told}. That leaves {figures.pairs:,}."


def _evidence(config: Config, rules: PairSet, figures: PairFigures) -> str:
    stage = config.stage(rules.stage)
    last = next((each for each in reversed(descendants(config, stage)) if each.output == "answer"), stage)
    these = "critiques" if stage.output == "critique" else f"answers of '{stage.name}'"
    found, chance = before_curation(vars(figures)), round(figures.chance_pairs or 0)
    pairs = f"the {counted(found, 'pair')} of '{rules.name}'" + " before curation" * (found != figures.pairs)
    if figures.withheld:
        return f"Luck alone may have given {pairs}, so its export is empty. More tasks may show an effect."
    if not found:
        return (
            f"'{rules.name}' has no pairs, as no group of {these} held one that could be chosen over another."
        )
    if figures.evidence == "found":
        return (
            f"The {last.name} does better after some {these} than after others. Chance alone would give "
            f"about {chance:,} of {pairs}."
        )
    if rules.confidence or found > 2 * chance:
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
