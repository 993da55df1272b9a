"""The job that comes before any sampling: it reads, selects, audits and orders the tasks."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from rollmill.core.config import Config
from rollmill.core.errors import RollmillError
from rollmill.core.progress import say
from rollmill.core.task import IMAGE_FAULTS, Task
from rollmill.engines.fetching import fetch_template
from rollmill.environments.code_copy import copy_code
from rollmill.environments.loader import Definition, Environments
from rollmill.environments.reading import audited_tasks, by_file, read_questions, write_task_table
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import open_thought
from rollmill.rollout.order import with_places
from rollmill.rollout.render import check_conversations
from rollmill.rollout.replay import with_replies
from rollmill.store.atomic import write_json, write_jsonl, write_text
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows
from rollmill.tasks.selection import Auditor, select_tasks

_EXAMPLE_CHARACTERS = 300


def write_tasks(
    config: Config, threads: int = 1, *, questions: Path | None = None, output: Path | None = None
) -> None:
    layout = Layout(config.output)
    layout.unused_replies.unlink(missing_ok=True)
    layout.unread_templates.unlink(missing_ok=True)
    read = _with_open_thoughts(config, questions_of(config))
    write_task_table(questions or layout.questions, read)
    supplied, unused = with_replies(config, read)
    if unused:
        write_jsonl(layout.unused_replies, unused)
        say(f"{layout.unused_replies} lists them all.")
    tasks = _audited(config, supplied, threads, cached=True)
    layout.used_images.unlink(missing_ok=True)
    if used := _image_folders(tasks):
        write_json(layout.used_images, used)
    check_conversations(config, tasks)
    with Environments.of(config) as environments:
        copy_code(environments, config.output, {task.environment for task in tasks})
    write_task_table(output or layout.tasks, _shareable(with_places(config, tasks)))
    if (tried := Layout(layout.preview).tasks).exists():  # an earlier release left secrets there too
        with suppress(RollmillError):
            write_task_table(tried, _shareable(list(read_rows(tried, Task))))
    print_audit(config, tasks)


def write_images(config: Config, *, output: Path) -> None:
    """The job that comes before `write_tasks`, where there is a network."""
    write_json(output, _image_folders(fetch_images(config, questions_of(config))))


def fetch_images(config: Config, questions: Sequence[Task]) -> list[Task]:
    """For the tasks that `limit` and `sample` choose. Images that failed before are tried again."""
    staged = {stage.environment for stage in config.stages}
    if not (needing := [task for task in questions if task.environment in staged and task.has_image]):
        return []
    files = by_file(config.data, questions)

    def choose(fetch: Auditor) -> list[Task]:
        def fetched(tasks: Sequence[Task]) -> list[Task]:
            done = iter(fetch([task for task in tasks if task.has_image]))
            return [next(done) if task.has_image else task for task in tasks]

        chosen = (task for source, own in files for task in select_tasks(source, own, config.seed, fetched))
        return [task for task in chosen if task.has_image]

    with Environments.of(config) as environments:
        return environments[needing[0].environment].fetch_images(needing, choose)


def _image_folders(tasks: Iterable[Task]) -> dict[str, str | None]:
    asked = (task for task in tasks if task.has_image)
    return {
        task.metadata["image"]: folder
        for task in asked
        if (folder := task.metadata["image_folder"]) or (task.excluded or "").startswith(IMAGE_FAULTS)
    }


def _with_open_thoughts(config: Config, tasks: Sequence[Task]) -> list[Task]:
    marks = functools.cache(lambda model: _open_thought(config, model))

    def told(task: Task) -> Task:
        stages = config.stages_for(task.environment, task.family)
        return replace(task, open_thought=mark) if stages and (mark := marks(stages[0].model)) else task

    return [told(task) for task in tasks]


def _open_thought(config: Config, name: str) -> str:
    """A trainer hands its reward function messages, which do not show how the chat template ends."""
    model = config.models[name]
    try:
        folder = fetch_template(model) if model.model and not model.chat_format else None
        return open_thought(Renderer(model, folder).render([{"role": "user", "content": "?"}]))
    except RollmillError as error:
        say(f"Warning: models.{name}: rewards cannot know whether its prompts open a thought. {error}")
        write_text(Layout(config.output).unread_templates, f"{error}\n")
        return ""


def _shareable(tasks: Iterable[Task]) -> Iterator[Task]:
    @functools.cache
    def hidden(name: str, definition: str) -> str:
        return msgspec.json.decode(definition, type=Definition).hidden(name).encode()

    return (replace(t, definition=t.definition and hidden(t.environment, t.definition)) for t in tasks)


def print_audit(config: Config, tasks: Sequence[Task]) -> None:
    with (console := Console(stderr=True, color_system=None)).capture() as table:
        console.print(audit_table(tasks))
    say(table.get().rstrip())
    idle = Counter(
        t.family for t in tasks if not t.excluded and not config.stages_for(t.environment, t.family)
    )
    for family, count in idle.items():
        say(f"No stage takes the family '{family}', so its {count:,} tasks are not sampled.")


def questions_of(config: Config) -> list[Task]:
    with Environments.of(config) as environments:
        return read_questions(config.data, environments)


def tasks_of(
    config: Config, questions: Sequence[Task], jobs: int = 1, *, cached: bool = True, fetches: bool = True
) -> list[Task]:
    """Unless it `fetches`, a task whose image is not here yet passes unaudited."""
    if fetches:
        fetch_images(config, questions)
    return _audited(config, with_replies(config, questions)[0], jobs, cached=cached, fetches=fetches)


def _audited(
    config: Config, questions: Sequence[Task], jobs: int, *, cached: bool, fetches: bool = True
) -> list[Task]:
    with Environments.of(config, jobs, cached=cached, fetches=fetches) as environments:
        return audited_tasks(
            config.data,
            questions,
            environments,
            seed=config.seed,
            untrainable=config.audit.untrainable,
            staged={stage.environment for stage in config.stages},
            corrections=config.audit.corrections,
        )


def audit_table(tasks: Sequence[Task]) -> RenderableType:
    """Counts per split, then one example of each kind of exclusion. Flags count runnable tasks only."""
    totals: dict[str, Counter[str]] = {name: Counter() for name in ("tasks", "runnable", "trainable")}
    excluded: dict[str, Counter[str]] = defaultdict(Counter)
    flagged: dict[str, Counter[str]] = defaultdict(Counter)
    examples: dict[str, str] = {}
    for task in tasks:
        totals["tasks"][task.split] += 1
        totals["trainable"][task.split] += task.trainable
        if task.excluded is None:
            totals["runnable"][task.split] += 1
            for flag in task.flags:
                flagged[flag][task.split] += 1
        else:
            kind, _, detail = task.excluded.partition(": ")
            excluded[kind][task.split] += 1
            examples.setdefault(kind, f"{kind}, such as task {task.task_id}: {detail}")

    kept = [(task.split, task.metadata.get("gold_columns_kept")) for task in tasks]
    if any(is_kept is not None for _, is_kept in kept):
        totals["every gold column kept"] = Counter(split for split, is_kept in kept if is_kept)

    splits = list(totals["tasks"])
    table = Table("Audit", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for split in splits:
        table.add_column(Text(split), justify="right")
    rows = [
        *totals.items(),
        *((f"excluded: {kind}", counts) for kind, counts in sorted(excluded.items())),
        *((f"flagged: {flag}", counts) for flag, counts in sorted(flagged.items())),
    ]
    for label, counts in rows:
        table.add_row(Text(label), *(f"{counts[split]:,}" for split in splits))
    return Group(table, *(Text(_one_line(examples[kind]), style="dim") for kind in sorted(examples)))


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text[:_EXAMPLE_CHARACTERS])
