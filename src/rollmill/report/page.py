"""Writes `report.html`."""

import html

from rollmill.core.config import Config
from rollmill.report.figures import read_summary
from rollmill.store.atomic import replacing
from rollmill.store.layout import Layout


def write_report(config: Config) -> None:
    headline = read_summary(config.output).headline
    with replacing(Layout(config.output).report) as scratch:
        text = f"<h1>{html.escape(headline.title)}</h1><p>{html.escape(' '.join(headline.details))}</p>"
        scratch.write_text(f'<!doctype html><meta charset="utf-8">{text}', encoding="utf-8")
