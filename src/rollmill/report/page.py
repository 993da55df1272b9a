"""Writes `report.html`: one file that needs no network."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jinja2

from rollmill.core.config import Config
from rollmill.environments.explanations import explain
from rollmill.report import wording
from rollmill.report.browser import Embedded
from rollmill.report.figures import Summary, read_summary
from rollmill.report.mistakes import mistake_tables
from rollmill.report.reader import open_catalog
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout

_STEPS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1.0)
MOST_STEPS = 5


def write_report(config: Config, *, output: Path | None = None) -> None:
    summary = read_summary(config.output)
    with open_catalog(config.output) as connection:
        embedded = Embedded(connection, config.output, summary)
    page = _templates().get_template("report.html")
    text = page.render(
        summary=summary,
        ran=[tree for tree in summary.trees if tree.scores],
        config=config,
        tokens=_tokens(summary),
        mistake_tables=mistake_tables(summary),
        embedded=embedded,
    )
    write_text(output or Layout(config.output).report, text)


def _tokens(summary: Summary) -> dict[str, dict[str, Counter[str]]]:
    """Totals by stage and by round."""
    totals: dict[str, dict[str, Counter[str]]] = {
        "stage": defaultdict(Counter),
        "round": defaultdict(Counter),
    }
    for tree in summary.trees:
        for stage in tree.stages:
            for total in (totals["stage"][stage.stage], totals["round"][wording.round_label(tree.round)]):
                total.update(
                    written=stage.completion_tokens, read=stage.prompt_tokens, uncounted=stage.uncounted
                )
                total.update(all=stage.completion_tokens + stage.prompt_tokens)
    return totals


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rollmill.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template is rendered once
    )
    for name in ("percent", "share", "points", "counted", "round_label", "decoding", "tree_label", "compact"):
        templates.filters[name] = getattr(wording, name)
    templates.filters["split_part"] = lambda tree: tree.partition("/")[2]
    templates.filters["spaced"] = wording.spaced
    templates.filters["number"] = "{:,}".format
    templates.globals |= {"axis_over": axis_over, "OUTCOMES": wording.OUTCOMES, "FINDINGS": wording.FINDINGS}
    templates.globals["explain"] = explain
    return templates


@dataclass(frozen=True)
class Axis:
    """A chart's scale. Charts are plain HTML, so that they reflow and follow the colour scheme."""

    ticks: list[float]

    def at(self, value: float) -> str:
        """A CSS length."""
        return f"{100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2f}%"


def axis_over(intervals: Iterable[tuple[float, float]]) -> Axis:
    """Round ticks that hold zero and every interval. The values lie between -1 and 1."""
    ends = [0.0, *(end for interval in intervals for end in interval)]
    for step in _STEPS:
        first, last = math.floor(min(ends) / step + 1e-9), math.ceil(max(ends) / step - 1e-9)
        if last - first <= MOST_STEPS:
            break
    if first == last:
        first, last = -1, 1
    return Axis([round(index * step, 3) for index in range(first, last + 1)])
