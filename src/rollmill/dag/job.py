"""What a script needs of its Snakemake job."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from rollmill.core.config import Config, parse_config
from rollmill.core.errors import InputError
from rollmill.core.memory import set_requested_mb
from rollmill.core.plan import Plan, Round, Tree
from rollmill.dag.job_log import reporting
from rollmill.store.layout import SAMPLED_TABLES, Layout, PairTable, StageTable, TreeTable
from rollmill.store.runs import job_name

if TYPE_CHECKING:
    from rollmill.rollout.stored import Shard

# Modules and rows hold few cycles, and the default would scan them again and again. Only scripts import this.
gc.set_threshold(100_000)

_STAGE_TABLES: dict[str, tuple[StageTable, ...]] = {"generate": SAMPLED_TABLES, "grade": ("grades",)}


@dataclass(frozen=True)
class Job:
    config: Config
    values: dict[str, Any]  # wildcards and params
    threads: int
    input: dict[str, Path]  # the single files that the rule names
    output: dict[str, Path]

    @property
    def stage(self) -> str:
        return str(self.values["stage"])

    @property
    def stages(self) -> list[str]:
        return list(self.values["stages"])

    @property
    def model(self) -> str:
        return str(self.values["model"])

    @property
    def round(self) -> Round:
        return Plan(self.config).round(self.values["round"])

    @property
    def tree(self) -> Tree:
        return Plan(self.config).tree(self.values["tree"])

    @property
    def shard(self) -> "Shard":
        from rollmill.rollout.stored import Shard

        return Shard(self.config, self.tree, int(self.values["shard"]))


@contextmanager
def running(snakemake: Any) -> Iterator[Job]:
    """Logs the job, shares its state and reports its failure."""
    _keep_pandas_out()
    config, wildcards = parse_config(snakemake.config), dict(snakemake.wildcards.items())
    per_cpu_mb = snakemake.resources.get("mem_mb_per_cpu")  # which SLURM's plugin prefers
    set_requested_mb(per_cpu_mb * snakemake.threads if per_cpu_mb else snakemake.resources.get("mem_mb"))
    name = job_name(snakemake.rule, *wildcards.values())
    with reporting(Layout(config.output), name, [Path(each) for each in snakemake.log]):
        values = dict(snakemake.params.items()) | wildcards
        job = Job(config, values, snakemake.threads, _named(snakemake.input), _named(snakemake.output))
        _check_outputs(job, snakemake.rule, snakemake.output)
        yield job
    gc.freeze()  # else Python would search every object for cycles on its way out


def _keep_pandas_out() -> None:
    """pyarrow imports it for its first array, in a third of a short job's time. It asks again if it must."""
    if "pyarrow" in sys.modules and "pandas" not in sys.modules:
        sys.meta_path.insert(0, refusal := _NoPandas())
        sys.modules["pyarrow"].array([])
        sys.meta_path.remove(refusal)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _named(files: Any) -> dict[str, Path]:
    return {name: Path(file) for name, file in files.items() if isinstance(file, str)}


def _check_outputs(job: Job, rule: str, declared: Iterable[str]) -> None:
    """A script is handed its named outputs. Snakemake would miss any other only after all the work."""
    unnamed = [path for path in map(Path, declared) if path not in job.output.values()]
    if not unnamed or (written := _written_by(job, rule)) is None:
        return
    places = {path.resolve() for path in written}
    if stray := next((path for path in unnamed if path.resolve() not in places), None):
        raise InputError(
            f"Rule {rule} declares the output {stray}, which its job does not write. It writes under "
            f"{job.config.output}: to move the results, change `output` in the config."
        )


def _written_by(job: Job, rule: str) -> list[Path] | None:
    """Where the layout has this job write. None for a rule that is not ours."""
    config, layout = job.config, Layout(job.config.output)
    tree, shard = job.values.get("tree", ""), job.values.get("shard", "")
    if rule in _STAGE_TABLES:
        return [layout.stage_table(tree, name, t, shard) for name in job.stages for t in _STAGE_TABLES[rule]]
    if rule == "credit":
        return [layout.tree_table(tree, table, shard) for table in get_args(TreeTable)]
    if rule == "choose_pairs":
        return [layout.pair_table(tree, p.name, t, shard) for p in config.pairs for t in get_args(PairTable)]
    from rollmill.dag.files import Dag  # too slow an import for the many jobs above

    dag = Dag(config)
    if tree and rule.startswith("export_"):
        return dag.export_files(job.tree)
    if tree and rule.startswith("predictions_"):
        return dag.prediction_files(job.tree)
    single = {
        "rl_prompts": [*dag.rl_prompt_files(), *dag.gold_sft_files()],
        "report": [layout.summary],
    }
    return single.get(rule)
