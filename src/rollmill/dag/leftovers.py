"""Removes results that the configuration no longer asks for and that could pass for current ones."""

import json
from contextlib import suppress

from rollmill.core.progress import say
from rollmill.dag.files import Dag
from rollmill.signals.exports.paths import MANIFEST


def remove_leftovers(dag: Dag) -> None:
    """All of these can be made again from the cache. A file that rollmill did not write is never touched."""
    _remove_old_exports(dag)
    for tree in dag.plan.trees:
        for table in (*dag.tree_tables(tree.name, "0"), *dag.pair_tables(tree.name, "0")):
            for shard in table.parent.glob("*.parquet"):
                if shard.stem.isdigit() and int(shard.stem) >= dag.config.shards:
                    shard.unlink()


def _remove_old_exports(dag: Dag) -> None:
    """Above all those of a file that has since been held out."""
    current = {*dag.rl_prompt_files(), *dag.gold_sft_files()}
    current.update(path for tree in dag.plan.train_trees for path in dag.export_files(tree))
    for manifest in dag.layout.export.glob(f"*/{MANIFEST}"):
        listed = []
        with suppress(ValueError, KeyError, TypeError):
            listed = [manifest.parent / name for name in json.loads(manifest.read_bytes())["files"]]
        for path in (*listed, manifest) if listed else ():
            if (
                path not in current
                and path.is_file()
                and path.resolve().is_relative_to(manifest.parent.resolve())
            ):
                path.unlink()
                say(f"Removed {path}, which this configuration does not export.")
