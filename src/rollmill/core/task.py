"""The unit of work: one question or one issue, in the same form for every environment."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import msgspec

from rollmill.core.names import Fields

TRAIN_SPLIT = "train"
DEFAULT_DIALECT = "SQLite"  # of a task whose inputs name none
IMAGE_FAULTS = ("missing_image", "bad_image")  # the exclusions that another fetch may cure

_FIELDS = msgspec.json.Decoder(dict[str, Any])


@dataclass(frozen=True, slots=True, kw_only=True)
class Shown:
    """What the report tells of a task besides its question. No template sees it."""

    answer_name: str = "answer"
    subject: str | None = None  # what it is about, such as a database. The report gives scores by it
    hint: str = ""
    golds: list[str] = field(default_factory=list)  # right answers. With none, the target is shown
    gold_result: str | None = None
    rule: str = ""  # by which its answers are graded, where its environment has several


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """`inputs`, `target` and `metadata` are stored as JSON objects, whose fields the environment names."""

    task_id: str = ""
    split: str = ""
    family: str = ""
    environment: str = ""
    source: str = ""  # the file it was read from
    position: int = 0  # among that file's tasks, from 0
    difficulty: str | None = None

    question: str = ""  # its `question` input, or else its first
    inputs_json: str = "{}"  # what a model may see
    target_json: str = "{}"  # what counts as right, which no template can reach
    metadata_json: str = "{}"  # neither, such as the path of its database or repository

    # What the audit found.
    content_digest: str | None = None  # of the files that it runs on
    excluded: str | None = None  # why it cannot run, as "<kind>: <detail>"
    flags: list[str] = field(default_factory=list)
    cluster: str | None = None  # equal for paraphrases
    shown: Shown = field(default_factory=Shown)  # what the report tells of it
    trainable: bool = False
    grading: str | None = None  # the settings it was audited under, as JSON, which the reward then uses
    reply_keys: list[str] = field(default_factory=list)  # of its replies, if its first stage is replayed
    open_thought: str = ""  # the mark, such as <think>, with which its first prompt begins the reasoning
    definition: str | None = None  # of a user's environment, as JSON, from which the reward makes it again

    sampling_order: int | None = None  # in which the prompts that start alike follow each other
    shard_place: float | None = None  # from 0 to 1, a range that the shards divide equally

    @property
    def inputs(self) -> dict[str, Any]:
        return _FIELDS.decode(self.inputs_json)

    @property
    def target(self) -> dict[str, Any]:
        return Fields(_FIELDS.decode(self.target_json))

    @property
    def metadata(self) -> dict[str, Any]:
        return _FIELDS.decode(self.metadata_json)

    @property
    def has_image(self) -> bool:
        return self.environment == "bash" and bool(self.metadata.get("image"))

    @property
    def target_key(self) -> object:
        """Changes with what counts as a right answer. The keys of trained weights hold it."""
        return self.target_json

    def first_draws(self, wanted: int) -> int:
        """How many of the samples that are wanted of its first stage can be had."""
        return min(wanted, len(self.reply_keys) or wanted)

    def for_grading(self) -> "Task":
        """Without the text that only a prompt or a report needs. A user's `score` may read the inputs."""
        unread = {"source", "reply_keys", "shown", "cluster", "sampling_order", "shard_place"}
        unread |= set() if self.definition else {"question", "inputs_json"}
        return Task(**{name: getattr(self, name) for name in _COMMON if name not in unread})


def _encoded(part: str) -> Any:
    """Stands in for a field, and drops what `__init__` gives it."""
    return property(lambda task: msgspec.json.encode(getattr(task, part)).decode(), lambda task, text: None)


class TypedTask(Task):
    """An environment's view of a task: a dataclass that names each field of the three JSON objects.

    The objects are written from the attributes whenever they are read. So a view that `replace` has changed
    is still a whole `Task`, and holds no text twice.
    """

    __slots__ = ()
    INPUTS: ClassVar[tuple[str, ...]] = ()  # one that it lacks is blank
    TARGET: ClassVar[tuple[str, ...]] = ()
    METADATA: ClassVar[tuple[str, ...]] = ()

    inputs_json, target_json, metadata_json = map(_encoded, ("inputs", "target", "metadata"))

    @property
    def inputs(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) or "" for name in self.INPUTS}

    @property
    def target(self) -> dict[str, Any]:
        return {name: value for name in self.TARGET if (value := getattr(self, name))}

    @property
    def metadata(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.METADATA}

    @classmethod
    def of(cls, task: Task) -> Self:
        if isinstance(task, cls):
            return task
        stored, names = task.inputs | task.target | task.metadata, cls.__dataclass_fields__
        own = {name: value for name, value in stored.items() if name in names and value != ""}
        return cls(**own | {name: getattr(task, name) for name in _COMMON})


_COMMON = tuple(each.name for each in fields(Task))


def pack(task: Task) -> str:
    """All that grading it needs, as one string that can travel in a trainer's data set."""
    needed = msgspec.to_builtins(task.for_grading())
    return msgspec.json.encode(
        {name: value for name, value in needed.items() if value and name != "shown"}
    ).decode()
