"""The data card, which makes `export/` a data set for `load_dataset` and the Hub.

It is made of the manifests alone, so it describes the files that are there, however far a run has come.
"""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rollmill.core.config import Config
from rollmill.core.plan import Plan
from rollmill.exports.paths import MANIFEST, export_files, gold_sft_files, rl_prompt_files
from rollmill.store.atomic import write_text
from rollmill.store.layout import Layout
from rollmill.store.locks import locked

Manifest = dict[str, Any]

# `datasets` takes the columns' types from its first chunk, and a later row may be the first with a tool call.
USUAL_CHUNK, LARGEST_CHUNK = 10 << 20, 128 << 20
_LOCAL_PATH = re.compile("[/~].*/.")
_LEFT_OUT = {"filtered": "by `where`", "dropped": "by corrections", "withheld": "as luck may explain them"}

_TEXT = """\
# Training data from rollmill

The replies were sampled from the models below and graded by each task's environment, not by people. Those
under `gold` came with the tasks. Held-out tasks are in no file.
{example}
## Files

| Config | File | Rows | Pairs left out |
|---|---|--:|---|
{files}

A file with no rows has no config. Nor has a parquet file, which holds the RL prompts for verl, with their
gold. Under `rendered` and `tinker` are the same rows in other forms. Each `manifest.json` has the digests.

In any run, a `sample_id` or `pair_id` stands for the same replies, and a `group_id` for one prompt.

## Models

{models}
## Settings

{settings}
## Sources

The tasks come from these files, given with digests. Their licences, and the models', may bind this data too.

{sources}"""


def write_card(config: Config) -> None:
    """Or removes it, where nothing is exported."""
    layout = Layout(config.output)
    if not layout.export.is_dir():
        return
    layout.logs.mkdir(exist_ok=True)
    with locked(layout.logs / "card.lock"):  # the last job to finish must be the last to write
        if manifests := dict(_manifests(config)):
            write_text(layout.card, _card(manifests))
        else:
            layout.card.unlink(missing_ok=True)


def _manifests(config: Config) -> Iterator[tuple[str, Manifest]]:
    """By folder, with only the files that the config still exports."""
    current = [path for tree in Plan(config).train_trees for path in export_files(config, tree)]
    current += [*gold_sft_files(config), *rl_prompt_files(config)]
    for path in (each for each in current if each.name == MANIFEST):
        with suppress(FileNotFoundError, ValueError):  # its job has yet to write it
            manifest, folder = json.loads(path.read_bytes()), path.parent
            files = {
                name: facts | {"bytes": (folder / name).stat().st_size}
                for name, facts in manifest["files"].items()
                if folder / name in current
            }
            yield folder.name, manifest | {"files": files}


def _card(manifests: Mapping[str, Manifest]) -> str:
    configs, lines = dict[str, Manifest](), []
    for folder, manifest in manifests.items():
        for file, facts in manifest["files"].items():
            if (path := f"{folder}/{file}").endswith((".py", ".jinja")):
                continue
            name = path.removesuffix(".jsonl").replace("/", "-")
            name = path.replace("/", ".") if name in configs else name
            if loads := path.endswith(".jsonl") and facts["bytes"]:
                configs[name] = _config(name, path, facts)
            rows = f"{facts['rows']:,}" if "rows" in facts else ""
            left_out = ", ".join(f"{facts[key]:,} {why}" for key, why in _LEFT_OUT.items() if facts.get(key))
            lines.append(f"| {f'`{name}`' if loads else ''} | `{path}` | {rows} | {left_out} |")
    header = {"tags": ["rollmill", "synthetic"], "task_categories": ["text-generation"]}
    example = "".join(
        f'\n```python\nfrom datasets import load_dataset\n\nrows = load_dataset(FOLDER_OR_REPO, "{name}", '
        'split="train")\n```\n'
        for name in list(configs)[:1]
    )
    body = _TEXT.format(
        example=example,
        files="\n".join(lines),
        models=_by_folder({name: each.get("models") for name, each in manifests.items()}),
        settings=_by_folder({name: _settings(each) for name, each in manifests.items()}),
        sources=_by_folder(
            {
                name: {key: e["data"][key] for key in ("files", "trainable_tasks")}
                for name, e in manifests.items()
            }
        ),
    )
    return f"---\n{_yaml(header | {'configs': list(configs.values())})}---\n\n{body}"


def _config(name: str, path: str, facts: Manifest) -> Manifest:
    return {
        "config_name": name,
        "data_files": [{"split": "train", "path": path}],
        # `datasets` caches a folder by its card, and would otherwise give the rows of an earlier run.
        "description": f"Digest {facts['digest']}",
        **({"chunksize": min(facts["bytes"], LARGEST_CHUNK)} if facts["bytes"] > USUAL_CHUNK else {}),
    }


def _settings(manifest: Manifest) -> Manifest:
    rule = {"rule": manifest["rule"]} if manifest["rule"] else {}
    return {"rollmill": manifest["versions"].get("rollmill"), **rule, **manifest.get("settings", {})}


def _by_folder(facts: Mapping[str, object]) -> str:
    """Folders that agree share a block. It is indented, since no text of a user's can end such a one."""
    folders = defaultdict(list)
    for name, each in facts.items():
        if each:
            folders[_yaml(without_local_paths(each))].append(f"`{name}`")
    blocks = (f"{', '.join(names)}:\n\n{textwrap.indent(text, '    ')}" for text, names in folders.items())
    return "\n".join(blocks) or "None was used.\n"


def without_local_paths(value: Any) -> Any:
    """An absolute path, which may name its user, gives way to its last part."""
    if isinstance(value, dict):
        named = dict[str, Any]()
        for key, each in value.items():
            name = without_local_paths(key)
            named[f"{name} ({len(named) + 1})" if name in named else name] = without_local_paths(each)
        return named
    if isinstance(value, list):
        return list(map(without_local_paths, value))
    return Path(value).name if isinstance(value, str) and _LOCAL_PATH.match(value) else value


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)
