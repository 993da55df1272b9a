"""Sets the kinds of mistake of each stage and round side by side."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from rollmill.report.figures import StageFigures, Summary, TreeFigures


@dataclass(frozen=True)
class MistakeTable:
    """Of one split and way of sampling, so that its columns can be compared."""

    kinds: list[str]  # the most common first
    stages: dict[str, list[tuple[TreeFigures, StageFigures]]]  # each in every round


def mistake_tables(summary: Summary) -> dict[str, MistakeTable]:
    """By a label such as "dev, greedy". The headline's comes first."""
    alike = defaultdict(list)
    for tree in summary.trees:
        alike[tree.tree.partition("/")[2]].append(tree)
    leading = (summary.headline.tree or "").partition("/")[2]
    tables = {}
    for name in sorted(alike, key=lambda name: name != leading):
        totals, stages = Counter[str](), defaultdict(list)
        for tree in alike[name]:
            for stage in tree.stages:
                # A selector's grades only repeat those of the answers that it chose.
                if stage.output == "answer" and stage.outcomes:
                    totals.update(stage.mistakes)
                    stages[stage.stage].append((tree, stage))
        analysed = {stage: own for stage, own in stages.items() if _is_analysed(own)}
        if totals:
            tables[name.replace(".", ", ")] = MistakeTable(
                [kind for kind, _ in totals.most_common()], analysed
            )
    return tables


def _is_analysed(rounds: list[tuple[TreeFigures, StageFigures]]) -> bool:
    """Wrong answers with no kinds are those of an environment that names none. Zeros would flatter it."""
    return any(stage.mistakes for _, stage in rounds) or all(
        "wrong" not in stage.outcomes for _, stage in rounds
    )
