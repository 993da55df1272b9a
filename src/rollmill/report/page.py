"""Writes `report.html`: one file that needs no network."""

from collections import Counter, defaultdict

import jinja2

from rollmill.core.config import Config
from rollmill.report import wording
from rollmill.report.axes import axis_over
from rollmill.report.browser import embed
from rollmill.report.duck import records
from rollmill.report.figures import Summary, read_summary
from rollmill.report.reader import open_catalog
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout

EXCLUSIONS_LISTED = 30


def write_report(config: Config) -> None:
    summary = read_summary(config.output)
    with open_catalog(config.output) as connection:
        embedded = embed(connection, config.output, summary)
        exclusions = records(
            connection,
            "SELECT task_id, split, left(question, 300) AS question, left(excluded, 500) AS reason "
            "FROM tasks WHERE excluded IS NOT NULL "
            # Each kind in turn, so that a common one cannot crowd out a rare one.
            "ORDER BY row_number() OVER (PARTITION BY split_part(excluded, ':', 1) ORDER BY task_id), "
            f"task_id LIMIT {EXCLUSIONS_LISTED}",
        )
    page = _templates().get_template("report.html")
    text = page.render(
        summary=summary,
        ran=[tree for tree in summary.trees if tree.scores],
        config=config,
        tokens=_tokens(summary),
        embedded=embedded,
        exclusions=exclusions,
    )
    write_text(Layout(config.output).report, text)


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
    templates.filters["number"] = "{:,}".format
    templates.globals |= {"axis_over": axis_over, "OUTCOMES": wording.OUTCOMES, "FINDINGS": wording.FINDINGS}
    return templates
