"""The configuration, one module a section."""

from rollmill.core.config.loading import load_config, parse_config
from rollmill.core.config.root import Config

__all__ = ["Config", "load_config", "parse_config"]
