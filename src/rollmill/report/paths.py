"""Where a held-out tree's predictions go."""

from dataclasses import dataclass
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.plan import Tree
from rollmill.core.task import TRAIN_SPLIT


@dataclass(frozen=True)
class Submission:
    """The answers to one task file, in each official grader's format."""

    source: Path
    bird: Path
    spider: Path


def submissions(config: Config, tree: Tree) -> list[Submission]:
    if tree.split == TRAIN_SPLIT or all(stage.environment != "sql" for stage in config.stages):
        return []
    sources = [source.path for source in config.data if source.split == tree.split]
    names = [source.stem for source in sources]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    found = []
    for source, name in zip(sources, names, strict=True):
        # Snakemake would read braces as a wildcard. BIRD's grader builds `predict_<split>.json` itself.
        folder = config.output / tree.name / "predictions" / name.replace("{", "_").replace("}", "_")
        stem = f"predict_{tree.split}"
        found.append(Submission(source, folder / f"{stem}.json", folder / f"{stem}.sql"))
    return found


def prediction_files(config: Config, tree: Tree) -> list[Path]:
    return [path for each in submissions(config, tree) for path in (each.bird, each.spider)]
