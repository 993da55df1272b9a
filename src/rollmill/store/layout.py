"""The name of every file under `output`. Rules pass wildcards here, jobs pass values."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rollmill.core.config import Config
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.core.task import TRAIN_SPLIT

StageTable = Literal["prompts", "nodes", "samples", "grades"]
TreeTable = Literal["standings", "leaves", "credit", "scores"]
PairTable = Literal["pairs", "pair_yield"]

SAMPLED_TABLES: tuple[StageTable, ...] = ("prompts", "nodes", "samples")
FAULTS_SUFFIX = ".faults"
IMAGE_RECORD = "image.json"  # in the cache, which only a whole image has


def faults_beside(table: Path) -> Path:
    """Exists while a stage's table lacks faulty tasks."""
    return table.with_name(table.name + FAULTS_SUFFIX)


def remove_if_faulty(table: Path) -> None:
    """The table goes before its list, so that it never passes for whole."""
    if faults_beside(table).exists():
        table.unlink(missing_ok=True)
        faults_beside(table).unlink()


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def questions(self) -> Path:
        """Every task of every file, before `limit`, `sample` and the audit."""
        return self.root / "questions.parquet"

    @property
    def tasks(self) -> Path:
        return self.root / "tasks.parquet"

    @property
    def unused_replies(self) -> Path:
        """Exists while a replayed file has replies with no task, or requests that failed."""
        return self.root / "unused_replies.jsonl"

    @property
    def unread_templates(self) -> Path:
        """Exists while a first stage's chat template is out of reach, so that the next run tries again."""
        return self.root / "models" / "unread-templates.txt"

    @property
    def fetched_images(self) -> Path:
        return self.root / "images" / "fetched.json"

    @property
    def used_images(self) -> Path:
        """The folder of each image that the audit asked for, or null if it could not be had."""
        return self.root / "images" / "used.json"

    @property
    def spending(self) -> Path:
        """An account for each model behind a chat API."""
        return self.root / "spending"

    def fetched_model(self, model: str) -> Path:
        return self.root / "models" / "fetched" / f"{model}.json"

    def trained_model(self, round_name: str, stage: str) -> Path:
        """Describes the weights that were trained for this round to sample from."""
        return self.root / "models" / round_name / f"{stage}.json"

    def model_for(self, plan: Plan, round_: Round, stage: str) -> Path:
        if trained := plan.trained_for(round_, stage):
            return self.trained_model(trained.name, stage)
        return self.fetched_model(plan.config.stage(stage).model)

    def stage_table(self, tree: str, stage: str, table: StageTable, shard: int | str) -> Path:
        return self.root / tree / "stages" / stage / table / f"{shard}.parquet"

    def tables_with_faults(self) -> list[Path]:
        return [each.with_suffix("") for each in self.root.glob(f"*/*/stages/*/*/*{FAULTS_SUFFIX}")]

    def remove_tables_with_faults(self) -> None:
        """So that their jobs run again, and try those tasks again."""
        for table in self.tables_with_faults():
            remove_if_faulty(table)

    def context_limit(self, tree: str, stage: str, shard: int | str) -> Path:
        """Exists while a server's context has truncated some of the shard's samples, and holds its length."""
        return self.root / tree / "stages" / stage / "context_limit" / f"{shard}.json"

    def tree_table(self, tree: str, table: TreeTable, shard: int | str) -> Path:
        return self.root / tree / table / f"{shard}.parquet"

    def pair_table(self, tree: str, pair_set: str, table: PairTable, shard: int | str) -> Path:
        return self.root / tree / table / pair_set / f"{shard}.parquet"

    def trajectories(self, tree: str) -> Path:
        return self.root / tree / "trajectories.jsonl"

    def predictions(
        self, config: Config, tree: RolloutSet, suffixes: Collection[str]
    ) -> Iterator[tuple[Path, list[Path]]]:
        """Each task file of a held-out tree, with the files that hold the answers to it."""
        sources = [source.path for source in config.data if source.split == tree.split != TRAIN_SPLIT]
        names = [source.stem for source in sources]
        if len({name.casefold() for name in names}) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
        for source, name in zip(sources, names, strict=True):
            # Snakemake would read braces as a wildcard. BIRD's grader builds `predict_<split>.json` itself.
            folder = self.root / tree.name / "predictions" / name.replace("{", "_").replace("}", "_")
            yield source, [folder / f"predict_{tree.split}{suffix}" for suffix in suffixes]

    @property
    def preview(self) -> Path:
        """Where `rollmill try` keeps its tables."""
        return self.root / "try"

    @property
    def export(self) -> Path:
        return self.root / "export"

    @property
    def card(self) -> Path:
        return self.export / "README.md"

    @property
    def environment_code(self) -> Path:
        """Not under `export`, which may be published."""
        return self.root / "environment_code"

    @property
    def rl_validation(self) -> Path:
        """Held-out prompts, and so not under `export`."""
        return self.root / "rl_validation.parquet"

    @property
    def catalog(self) -> Path:
        return self.root / "results.duckdb"

    @property
    def summary(self) -> Path:
        return self.root / "summary.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def slurm_runs(self) -> Path:
        """The names of the SLURM jobs that may still be at work here."""
        return self.logs / "slurm-runs.txt"

    @property
    def run_record(self) -> Path:
        return self.logs / "run.json"

    def faulty_tasks(self, mark: str) -> Path:
        """Named for its content, as a config may point at it."""
        return self.logs / f"faulty-tasks-{mark}.csv"

    def job_state(self, job: str) -> Path:
        return self.logs / "states" / f"{job}.json"

    def attempt_log(self, rule: str, *wildcards: str) -> Path:
        """The log that a rule declares. Snakemake deletes it before each attempt."""
        return self.logs / "latest" / f"{'.'.join([rule, *wildcards])}.log"

    def log(self, job: str) -> Path:
        return self.logs / f"{job.replace('/', '.')}.log"


def results_near(*folders: Path) -> list[Path]:
    """The results folders that hold these folders, are them or lie beside them."""
    parents = {parent for folder in folders for parent in folder.absolute().parents[:2]}
    found = (
        path for parent in parents for each in ("", "*/") for path in parent.glob(f"{each}models/fetched")
    )
    return sorted({path.parents[1] for path in found})
