"""Aggregates the catalog into `summary.json`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from statistics import NormalDist
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.stages import PairSet
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.core.records import before_curation
from rollmill.core.task import TRAIN_SPLIT
from rollmill.exports.pairs import beats_luck, is_found, is_noise
from rollmill.report.catalog import Connection, literal, open_catalog, records, statement
from rollmill.report.figures import (
    Comparison,
    Difference,
    Drafts,
    Kind,
    PairFigures,
    PositionCount,
    RewardScale,
    Scores,
    SelectorFigures,
    SplitAudit,
    StageFigures,
    Summary,
    TreeFigures,
)
from rollmill.report.findings import bills, chat_notes, notes, partial_credit_in_words
from rollmill.report.headline import headline, main_comparisons
from rollmill.report.statistics import (
    Cluster,
    accuracy_interval,
    adjusted,
    compare_rounds,
    compare_scores,
    pass_at_k,
    shared_tasks,
)
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout

Sums = dict[str, Any]
TRAITS = ("family", "difficulty", "database")
FALSE_ALARMS = 0.01  # the share of even-handed selectors that are called biased
FEWEST_EXPECTED = 5  # below which the normal curve is no guide


def write_summary(config: Config) -> None:
    with open_catalog(config.output) as connection:
        connection.execute(statement("clustered"))
        (run,) = records(connection, "SELECT rollmill, rule FROM run")
        audit = [SplitAudit(**row) for row in records(connection, statement("audit"))]
        audit.sort(key=lambda each: config.splits.index(each.split))
        scale = _scale(connection)
        partial = [] if scale else list(_partial_credit(connection))
        measure = f"reward / {scale.span}" if scale else "accuracy"
        trees = list(_trees(connection, config, audit, measure))
        compared = list(_comparisons(connection, Plan(config), measure))
    compared = adjusted(compared, main_comparisons(trees, compared).__contains__)
    billed = bills(config)
    costs = [bill.cost for bill in billed if bill.cost is not None]
    summary = Summary(
        **run,
        headline=headline(trees, compared, audit, scale),
        comparisons=compared,
        audit=audit,
        trees=trees,
        notes=[*partial, *notes(config, trees, scale), *chat_notes(config, trees, billed)],
        bills=billed,
        cost=math.fsum(costs) if costs else None,
        scale=scale,
    )
    write_json(Layout(config.output).summary, summary)


def _scale(connection: Connection) -> RewardScale | None:
    found = records(connection, "FROM reward_scale")
    return RewardScale(**found[0]) if found else None


def _partial_credit(connection: Connection) -> Iterator[str]:
    """A weighted reward that reaches 1 now and then looks just like a scorer that gives partial credit."""
    query = (
        "SELECT count(*) FROM grades WHERE correct_assumed AND choice IS NULL AND reward > 0 AND reward < 1"
    )
    ((count,),) = connection.execute(query).fetchall()
    if count:
        yield partial_credit_in_words(count)


def _trees(
    connection: Connection, config: Config, audit: Sequence[SplitAudit], measure: str
) -> Iterator[TreeFigures]:
    slices, stages, pairs, parts = (
        _by_tree(connection, statement(name)) for name in ("slices", "stages", "pair_sets", "parts")
    )
    selectors = _by_tree(connection, statement("selectors")) if config.selectors else {}
    disputed = dict(connection.execute("SELECT tree, count(*) FROM disputed GROUP BY tree").fetchall())
    excluded = {each.split: each.tasks - each.runnable for each in audit}
    rules = {each.name: each for each in config.pairs}
    tests = sum(row["signal"] == "value" for rows in pairs.values() for row in rows)
    for tree in Plan(config).trees:
        by: dict[str, dict[str, Scores]] = defaultdict(dict)
        for (trait, label), rows in itertools.groupby(slices[tree.name], itemgetter("trait", "label")):
            by[trait][label] = _scores(list(rows))
        interval = accuracy_of_all = None
        if scores := by["all"].get(""):
            clusters = connection.execute(
                "SELECT sum(accuracy), count(*) FROM clustered "
                f"WHERE tree = {literal(tree.name)} GROUP BY cluster"
            ).fetchall()
            interval = accuracy_interval([Cluster(*row) for row in clusters])
            accuracy_of_all = round(
                scores.accuracy * scores.tasks / (scores.tasks + excluded[tree.split]), 12
            )
        gains = _stage_gains(connection, tree, measure)
        yield TreeFigures(
            tree=tree.name,
            round=tree.round.name,
            arm=tree.round.arm,
            seed=tree.round.seed,
            split=tree.split,
            greedy=tree.greedy,
            scores=scores,
            interval=interval,
            accuracy_of_all=accuracy_of_all,
            stages=[
                _stage(row, by["stage"].get(row["stage"]), gains.get(row["stage"]), parts[tree.name])
                for row in stages[tree.name]
            ],
            by={trait: by[trait] for trait in TRAITS},
            pair_sets=[_pair_set(row, rules[row["pair_set"]], tests) for row in pairs[tree.name]],
            selectors=[_selector(row) for row in selectors.get(tree.name, ())],
            disputed=disputed.get(tree.name, 0),
        )


def _by_tree(connection: Connection, query: str) -> Mapping[str, list[Sums]]:
    rows = defaultdict(list)
    for row in records(connection, query):
        rows[row.pop("tree")].append(row)
    return rows


def _pair_set(row: Sums, rules: PairSet, tests: int) -> PairFigures:
    sums = row.pop("spread"), row.pop("spread_squares"), row.pop("spread_tasks")
    found = row.pop("certain_differences") or is_found(*sums, max(tests, 1))
    found = found or (rules.confidence and beats_luck(before_curation(row), row["chance_pairs"]))
    # Shuffling takes all variation for luck. Where some of it is real, only the rest can make chance pairs.
    noise = row.pop("noise")
    lucky = noise / (noise + sums[0]) if found and sums[0] > 0 else 1
    tested = {"evidence": "found" if found else "none", "chance_pairs": round(row["chance_pairs"] * lucky, 1)}
    return PairFigures(
        **row | (tested if row["signal"] == "value" else {"chance_pairs": None, "tested_groups": None}),
        withheld=is_noise(rules, before_curation(row), row["chance_pairs"]),
    )


def _scores(rows: Sequence[Sums]) -> Scores:
    """Each row sums the tasks that have the same numbers of draws and of correct draws."""
    tasks = sum(row["tasks"] for row in rows)

    def mean(column: str) -> float:
        return round(math.fsum(row[column] for row in rows) / tasks, 12)

    def mean_pass(k: int) -> float:
        chances = (row["tasks"] * pass_at_k(row["draws"], row["correct_draws"], k) for row in rows)
        return round(math.fsum(chances) / tasks, 12)

    most = min(row["draws"] for row in rows)
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))} - {0})
    return Scores(
        tasks=tasks,
        accuracy=mean("accuracy"),
        reward=mean("reward"),
        vote=mean("vote") if mean("voters") == 1 else None,
        oracle=mean("oracle"),
        pass_at_k={k: mean_pass(k) for k in sizes},
    )


def _stage(row: Sums, scores: Scores | None, gain: Difference | None, parts: Sequence[Sums]) -> StageFigures:
    answers = row["output"] == "answer"
    drafts = Drafts(
        right=row["right_drafts"],
        wrong=row["wrong_drafts"],
        **{name: row[name] if answers else None for name in ("repaired", "broken")},
        **{name: None if answers else row[name] for name in ("false_alarms", "misses", "no_verdict")},
    )
    return StageFigures(
        stage=row["stage"],
        output=row["output"],
        scores=scores,
        gain=gain,
        parts={each["part"]: each["mean"] for each in parts if each["stage"] == row["stage"]},
        drafts=drafts if row["has_drafts"] else None,
        nodes=row["nodes"],
        cached_share=row["cached_share"],
        skipped=row["skipped"],
        outcomes=row["outcomes"] or {},
        flags=row["flags"] or {},
        mistakes=row["mistakes"] or {},
        probed=row["probed"] or 0,
        fragile=row["fragile"] or 0,
        tool_mistakes=row["tool_mistakes"] or {},
        finish_reasons=row["finish_reasons"] or {},
        **{
            name: row[name] or 0
            for name in ("samples", "extra_samples", "prompt_tokens", "completion_tokens", "uncounted")
        },
    )


def _comparisons(connection: Connection, plan: Plan, measure: str) -> Iterator[Comparison]:
    """Reads the table that `clustered.sql` makes."""
    clusters = dict(connection.execute("SELECT DISTINCT task_id, cluster FROM clustered").fetchall())
    pooled = defaultdict[RolloutSet, dict[int | None, dict[str, float]]](dict)
    for tree in (each for each in plan.trees if each.split != TRAIN_SPLIT):
        query = f"SELECT task_id, {measure} FROM clustered WHERE tree = {literal(tree.name)}"
        pooled[tree.pooled][tree.round.seed] = dict(connection.execute(query).fetchall())
    for tree, new in pooled.items():
        for kind, other in _rivals(plan, tree.round):
            if shared_tasks(old := pooled[replace(tree, round=other)], new):
                yield compare_rounds(kind, tree, other, old, new, clusters)


def _stage_gains(connection: Connection, tree: RolloutSet, measure: str) -> dict[str, Difference]:
    """Each later stage against the one that answered the same task before it. Reads `clustered` too."""
    rows = connection.execute(
        f"SELECT stage, cluster, lag(scores.{measure}) OVER (PARTITION BY task_id ORDER BY position) draft, "
        f"scores.{measure} FROM scores JOIN stages USING (stage) JOIN clustered USING (tree, task_id) "
        f"WHERE tree = {literal(tree.name)} QUALIFY draft IS NOT NULL ORDER BY position"
    ).fetchall()
    return {
        stage: compare_scores(row[1:] for row in own)
        for stage, own in itertools.groupby(rows, lambda row: row[0])
    }


def _rivals(plan: Plan, round_: Round) -> Iterator[tuple[Kind, Round]]:
    if round_ != plan.rounds[0]:
        yield "previous", round_.previous
    if round_.index > 1:
        yield "first", Round(0)
    rounds = dict.fromkeys(each.pooled for each in plan.rounds)
    for earlier in itertools.takewhile(lambda each: each != round_, rounds):
        if earlier.index == round_.index:
            yield "arms", earlier


def _selector(row: Sums) -> SelectorFigures:
    places = row.pop("positions") or []
    positions = [
        PositionCount(each["position"], each["chosen"], round(each["expected"], 6)) for each in places
    ]
    return SelectorFigures(**row, positions=positions, favoured=_favoured(places))


def _favoured(places: Sequence[dict[str, Any]]) -> int | None:
    """The order is shuffled, so a selector that goes by content, well or badly, picks each place alike."""
    excess = {
        each["position"]: (each["chosen"] - each["expected"] - 0.5) / math.sqrt(each["variance"])
        for each in places
        if each["expected"] >= FEWEST_EXPECTED
    }
    if not excess or max(excess.values()) < NormalDist().inv_cdf(1 - FALSE_ALARMS / len(excess)):
        return None
    return int(max(excess, key=excess.__getitem__))
