"""Which files are written for trainers."""

from rollmill.core.config.section import Section


class Exports(Section):
    """Which files are written for trainers."""
