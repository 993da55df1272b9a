"""How each selector of a tree did, and whether it favours a position."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

from rollmill.core.config import Config
from rollmill.report.duck import Connection, records, statement
from rollmill.report.figures import Position, SelectorFigures, TreeFigures

FALSE_ALARMS = 0.01  # the share of even-handed selectors that are called biased
FEWEST_EXPECTED = 5  # below which the normal curve is no guide


def with_selectors(connection: Connection, config: Config, trees: list[TreeFigures]) -> list[TreeFigures]:
    if not config.selectors:  # an older catalog lacks the columns
        return trees
    found = [(row.pop("tree"), _figures(row)) for row in records(connection, statement("selectors"))]
    return [replace(tree, selectors=[each for name, each in found if name == tree.tree]) for tree in trees]


def _figures(row: dict[str, Any]) -> SelectorFigures:
    places = row.pop("positions") or []
    positions = [Position(each["position"], each["chosen"], round(each["expected"], 6)) for each in places]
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
