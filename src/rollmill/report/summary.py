"""Aggregates the catalog into `summary.json`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rollmill.core.config import Config
from rollmill.core.config.stages import PairSet
from rollmill.core.plan import Plan, Tree
from rollmill.exports.evidence import beats_luck, is_found, is_noise
from rollmill.report.bills import bills, chat_notes
from rollmill.report.comparisons import comparisons, stage_gains
from rollmill.report.duck import Connection, literal, records, statement
from rollmill.report.figures import (
    Difference,
    Drafts,
    PairFigures,
    Scores,
    SplitAudit,
    StageFigures,
    Summary,
    TreeFigures,
)
from rollmill.report.headline import headline
from rollmill.report.notes import notes
from rollmill.report.reader import open_catalog
from rollmill.report.selection import with_selectors
from rollmill.report.statistics import Cluster, accuracy_interval, pass_at_k
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout

Sums = dict[str, Any]
TRAITS = ("family", "difficulty", "database")


def write_summary(config: Config) -> None:
    plan = Plan(config)
    with open_catalog(config.output) as connection:
        connection.execute(statement("clustered"))
        (run,) = records(connection, "SELECT rollmill, rule FROM run")
        audit = [SplitAudit(**row) for row in records(connection, statement("audit"))]
        audit.sort(key=lambda each: config.splits.index(each.split))
        excluded = {each.split: each.tasks - each.runnable for each in audit}
        slices, stages, pairs = (_by_tree(connection, name) for name in ("slices", "stages", "pair_sets"))
        trees = [
            _tree(
                connection,
                tree,
                excluded.get(tree.split, 0),
                slices[tree.name],
                stages[tree.name],
                pairs[tree.name],
                sum(row["signal"] == "value" for rows in pairs.values() for row in rows),
                {each.name: each for each in config.pairs},
            )
            for tree in plan.trees
        ]
        trees = with_selectors(connection, config, trees)
        compared = list(comparisons(connection, plan))
    billed = bills(config)
    costs = [bill.cost for bill in billed if bill.cost is not None]
    summary = Summary(
        **run,
        headline=headline(trees, compared, audit),
        comparisons=compared,
        audit=audit,
        trees=trees,
        notes=[*notes(config, trees), *chat_notes(config, trees, billed)],
        bills=billed,
        cost=math.fsum(costs) if costs else None,
    )
    write_json(Layout(config.output).summary, summary)


def _by_tree(connection: Connection, name: str) -> Mapping[str, list[Sums]]:
    rows = defaultdict(list)
    for row in records(connection, statement(name)):
        rows[row.pop("tree")].append(row)
    return rows


def _tree(
    connection: Connection,
    tree: Tree,
    excluded: int,
    slices: Sequence[Sums],
    stages: Sequence[Sums],
    pairs: Sequence[Sums],
    tests: int,
    pair_sets: Mapping[str, PairSet],
) -> TreeFigures:
    by: dict[str, dict[str, Scores]] = defaultdict(dict)
    for (trait, label), rows in itertools.groupby(slices, lambda row: (row["trait"], row["label"])):
        by[trait][label] = _scores(list(rows))
    scores = by["all"].get("")
    clusters = connection.execute(
        f"SELECT sum(accuracy), count(*) FROM clustered WHERE tree = {literal(tree.name)} GROUP BY cluster"
    ).fetchall()
    gains = stage_gains(connection, tree)
    ((disputed,),) = connection.execute(
        f"SELECT count(*) FROM disputed WHERE tree = {literal(tree.name)}"
    ).fetchall()
    return TreeFigures(
        tree=tree.name,
        round=tree.round.name,
        arm=tree.round.arm,
        split=tree.split,
        greedy=tree.greedy,
        scores=scores,
        interval=accuracy_interval([Cluster(*row) for row in clusters]) if clusters else None,
        accuracy_of_all=round(scores.accuracy * scores.tasks / (scores.tasks + excluded), 12)
        if scores
        else None,
        stages=[_stage(row, by["stage"].get(row["stage"]), gains.get(row["stage"])) for row in stages],
        by={trait: by[trait] for trait in TRAITS},
        pair_sets=[_pair_set(row, pair_sets[row["pair_set"]], tests) for row in pairs],
        disputed=disputed,
    )


def _pair_set(row: Sums, rules: PairSet, tests: int) -> PairFigures:
    sums = row.pop("spread"), row.pop("spread_squares"), row.pop("spread_tasks")
    found = row.pop("certain_differences") or is_found(*sums, max(tests, 1))
    found = found or (rules.confidence and beats_luck(row["pairs"], row["chance_pairs"]))
    # Shuffling takes all variation for luck. Where some of it is real, only the rest can make chance pairs.
    noise = row.pop("noise")
    lucky = noise / (noise + sums[0]) if found and sums[0] > 0 else 1
    tested = {"evidence": "found" if found else "none", "chance_pairs": round(row["chance_pairs"] * lucky, 1)}
    return PairFigures(
        **row | (tested if row["signal"] == "value" else {"chance_pairs": None, "tested_groups": None}),
        withheld=is_noise(rules, row["pairs"], row["chance_pairs"]),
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


def _stage(row: Sums, scores: Scores | None, gain: Difference | None) -> StageFigures:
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
        drafts=drafts if row["has_drafts"] else None,
        nodes=row["nodes"],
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
