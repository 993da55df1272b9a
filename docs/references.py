"""Writes the reference from the code that it describes. Run by `make docs`."""

import ast
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rollmill.cli.app import app
from rollmill.core import generation, records
from rollmill.core.config import Config
from rollmill.core.task import Shown, Task
from rollmill.environments.reading import stored_task_type
from rollmill.store.tables import schema_of

GENERATED = "<!-- Written by `make docs`. Edit the code, or docs/references.py. -->\n"

CONFIGURATION = """\
# Reference

This page lists every [key](#configuration), [command](#commands), [file and column](#files-and-tables).

## Configuration

Most runs need only the keys of this example. It draws four SQL answers to each of 200 questions, and pairs a
right one with a wrong one.

```yaml
output: results
data:
  - {split: train, path: questions.csv, databases: shop.db, sample: 200}
models:
  coder: {engine: vllm, model: Qwen/Qwen2.5-Coder-7B-Instruct}
stages:
  - {name: planner, model: coder, prompt: planner, k: 4, temperature: 0.7, max_tokens: 512}
pairs:
  - {name: planner, stage: planner}
```

`rollmill run` reads `config.yaml`. A file given with `--configfile` replaces it whole, and `--config seed=7`
overrides single keys. Relative paths start at the working directory. Every key is checked before any job
runs. With the `config.schema.json` that `rollmill init` writes, an editor completes and checks the keys.
"""

COMMANDS = """\
## Commands

A command exits with 2 when its input is wrong, and with 1 when a check, a job or the machine fails.
"""

TABLES = """\
## Files and tables

Everything lies under `output`. A *tree* is one round on one split, such as `round0/train`,
`round1-collab/dev` or `round0/dev.greedy`. Ids are unique within a tree.

| Path | Holds |
|---|---|
| `unused_replies.jsonl` | Replayed replies that have no task, and requests that failed |
| `questions.parquet` | [Task](#task): every row of every file, before selection |
| `tasks.parquet` | [Task](#task): the selected tasks, audited, with those that cannot run and why |
| `<tree>/stages/<stage>/prompts/<shard>.parquet` | [Prompt](#prompt) |
| `<tree>/stages/<stage>/nodes/<shard>.parquet` | [Node](#node) |
| `<tree>/stages/<stage>/samples/<shard>.parquet` | [Sample](#sample) |
| `<tree>/stages/<stage>/grades/<shard>.parquet` | [Grade](#grade) |
| `<tree>/standings/<shard>.parquet` | [NodeResult](#noderesult) |
| `<tree>/scores/<shard>.parquet` | [TaskScore](#taskscore) |
| `<tree>/leaves/<shard>.parquet` | [Leaf](#leaf) |
| `<tree>/credit/<shard>.parquet` | [Credit](#credit) |
| `<tree>/pairs/<name>/<shard>.parquet` | [Pair](#pair) |
| `<tree>/pair_yield/<name>/<shard>.parquet` | [PairYield](#pairyield) |
| `<tree>/trajectories.jsonl` | A line a task. Each of its `trajectories` is a leaf with its `steps` |
| `<tree>/predictions/` | Held-out answers for the official graders: see [Evaluation](evaluation.md) |
| `export/` | Files for trainers: see [Exports](exports.md) |
| `models/` | Which weights each round sampled from |
| `results.duckdb` | Every table by name: see [Queries](evaluation.md#queries) |
| `summary.json`, `report.html` | The headline figures, and the report |
| `logs/` | What each job said, and how far the run is: see [Running](running.md) |
| `try/` | The tables of the latest `rollmill try` |
| `cache/` | The row cache: see [Reuse](running.md#reuse) |

A run removes the exports and shards that its config no longer asks for. Tables of former stages, pair sets or
rounds are left in place and ignored, so query `results.duckdb` in preference to a glob.

Every parquet table and cache file carries its format version in the metadata key `rollmill.format`. Later
releases open the files of earlier ones. A file in a newer format is refused, with a message to upgrade.

A column holds strings unless another type is given.
"""

SHORT_FORMS = {
    "Model.revision": ["integer"],
    "Model.command": ["string"],
    "Model.args": ["string", "array"],
    "Model.price": ["object"],
    "Recipe.command": ["string"],
}

RECORDS = (
    *(Task, records.Prompt, records.Node, records.Sample, records.Grade, records.Leaf, records.Credit),
    *(
        records.NodeResult,
        records.TaskScore,
        records.Pair,
        records.PairYield,
        Shown,
        records.CritiqueSection,
        generation.Turn,
        generation.Call,
        generation.Segment,
    ),
)


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    lines = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in (names, *rows)]
    rendered = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([rendered[0], "|---" * len(names) + "|", *rendered[1:]]) + "\n"


def bullets(lines: Iterable[str]) -> str:
    """Markdown would hide a `<tag>` that is not in a code span."""
    return re.sub(r"(`[^`]*`)|<", lambda found: found[1] or "\\<", "".join(f"- {line}\n" for line in lines))


def nested(hint: Any) -> Iterator[Any]:
    yield hint
    for argument in typing.get_args(hint):
        yield from nested(argument)


def sections_in(field: FieldInfo) -> list[type[BaseModel]]:
    return [
        hint for hint in nested(field.annotation) if inspect.isclass(hint) and issubclass(hint, BaseModel)
    ]


def field_docs(section: type[BaseModel]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        statement.target.id: following.value.value
        for statement, following in itertools.pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def describe_key(name: str, field: FieldInfo, doc: str) -> tuple[str, str, str]:
    literals = (hint for hint in nested(field.annotation) if typing.get_origin(hint) is typing.Literal)
    if choices := [f"`{choice}`" for hint in literals for choice in typing.get_args(hint)]:
        doc += f" Values: {', '.join(choices)}."
    for section in sections_in(field):
        doc += f" See [{section.__name__}](#{section.__name__.lower()})."
    if field.is_required():
        return f"`{name}`", "required", doc
    default = None if sections_in(field) else to_jsonable_python(field.get_default(call_default_factory=True))
    shown = json.dumps(default)
    return (
        f"`{name}`",
        "" if default in (None, [], {}) else f"`` {shown} ``" if "`" in shown else f"`{shown}`",
        doc,
    )


def all_sections() -> list[type[BaseModel]]:
    sections: list[type[BaseModel]] = [Config]
    for section in sections:
        for field in section.model_fields.values():
            sections += [inner for inner in sections_in(field) if inner not in sections]
    return sections


def configuration() -> Iterator[str]:
    yield CONFIGURATION
    for section in all_sections():
        docs = field_docs(section)
        if section is not Config:
            yield f"### {section.__name__}\n\n{inspect.getdoc(section)}\n"
        rows = [describe_key(name, field, docs[name]) for name, field in section.model_fields.items()]
        yield table(("Key", "Default", "Meaning"), rows)


def all_commands(group: Any = None, prefix: str = "rollmill") -> Iterator[tuple[str, Any]]:
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from all_commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def describe_argument(parameter: Any) -> str:
    is_option = parameter.opts[0].startswith("-")
    spelling = ", ".join(parameter.opts) if is_option else parameter.metavar or parameter.name.upper()
    unset = parameter.default is None or parameter.default is False or parameter.default == ""
    default = " (required)" if parameter.required else "" if unset else f" (default `{parameter.default}`)"
    return f"`{spelling}`{default}{': ' + parameter.help if parameter.help else ''}"


def commands() -> Iterator[str]:
    yield COMMANDS
    for name, command in all_commands():
        yield f"### {name}\n\n{inspect.cleandoc(command.help)}\n"
        if command.params:
            yield bullets(describe_argument(parameter) for parameter in command.params)


def describe_column(field: Any) -> str:
    kind = re.sub(r"<item: (\w+).*", r" of \1", str(field.type))
    return f"`{field.name}`" + ("" if kind == "string" else f" ({kind})")


def tables() -> Iterator[str]:
    yield TABLES
    for record in RECORDS:
        notes = dict(re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(record), re.MULTILINE))
        doc = "" if record.__doc__.startswith(f"{record.__name__}(") else f"\n{inspect.getdoc(record)}\n"
        yield f"### {record.__name__}\n{doc}"
        fields = schema_of(record)
        plain = ", ".join(describe_column(field) for field in fields if field.name not in notes)
        noted = [f"{describe_column(field)}: {notes[field.name]}" for field in fields if field.name in notes]
        if record is Task:
            own = (field for field in schema_of(stored_task_type()) if field.name not in fields.names)
            noted.append(f"Of SQL and bash tasks: {', '.join(map(describe_column, own))}")
        yield bullets(line for line in (plain, *noted) if line)


def json_schema() -> str:
    """For editors. It allows the short forms that the config's validators read."""
    schema = Config.model_json_schema()
    for section in all_sections():
        described = schema if section is Config else schema["$defs"][section.__name__]
        for name, doc in field_docs(section).items():
            key = described["properties"][section.model_fields[name].alias or name]
            key.pop("title", None)
            if others := SHORT_FORMS.get(f"{section.__name__}.{name}"):
                key["anyOf"] = [*(key.pop("anyOf", None) or [{"type": key.pop("type")}]), {"type": others}]
            key["description"] = " ".join(doc.split())
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


def pages() -> dict[str, str]:
    """By their paths from this folder."""
    reference = "\n".join([GENERATED, *configuration(), *commands(), *tables()])
    return {"reference.md": reference, "../config.schema.json": json_schema()}


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text, encoding="utf-8")
