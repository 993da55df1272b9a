"""The levels of the tree and the pairs that are drawn from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rollmill.core.config.environments import AGENT_TURNS, DEFAULT_ENVIRONMENT, BuiltIn
from rollmill.core.config.section import Name, Section, complaint
from rollmill.core.generation import Sampling

DEFAULT_CANDIDATES = 5
MOST_SAMPLES = 1024  # of one prompt
DEFAULT_CONFIDENCE, DEFAULT_MOST_DRAWS = 0.95, 24


class Stage(Section):
    """One level of the tree."""

    name: Name
    """Later templates see this stage under its name, with `_` for `-`."""
    model: str
    """A key of `models`."""
    prompt: str | None = None
    """A built-in template's name or the path of a `.jinja` file. It is needed unless there are `messages`."""
    messages: str | None = None
    """One of the environment's `inputs`, which holds a [conversation](pipelines.md#conversations) to send.
    A `prompt` then adds one more user message."""
    system: str | None = None
    """A system message, sent as it is. A conversation that begins with its own keeps that one."""
    output: Literal["answer", "critique", "choice"] = "answer"
    """An answer is executed and scored. A critique is read for its verdict. A choice picks one of the task's
    final answers, and makes the stage a [selector](pipelines.md#choosing-the-best-answer)."""
    max_candidates: Annotated[int, Field(ge=2)] | None = None
    """The most answers that a selector sees at once, by default 5. More than that meet in a knockout."""
    k: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1
    """Samples of each prompt."""
    max_k: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] | None = None
    """After `k`, a group of the train split draws up to this many to get pairs that share no text.
    It also limits the draws that settle a pair by `value` above this stage, which by default go up to 24."""
    subtrees: Literal["answer", "result"] = "answer"
    """With `result`, answers that gave the same result share one subtree, whose prompts show the first."""
    temperature: NonNegativeFloat | Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] = 0.7
    """With a list of T temperatures, sample i uses temperature i mod T."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling."""
    top_k: NonNegativeInt = 0
    """Sample among this many tokens; 0 keeps them all."""
    max_tokens: PositiveInt = 1024
    """The longest reply."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end a reply, besides the chat format's own."""
    when: str | None = None
    """A Jinja expression. Where it is false the stage is skipped and the answer above carries forward."""
    paired_with: str | None = None
    """The previous stage's name. Its sample i is followed by sample i of this one only, not by all `k`."""
    sections: tuple[Name, ...] = ("select", "condition", "join", "order")
    """The tags that part a critique into sections, each with a verdict of its own."""
    section: Name | None = None
    """A tag that wraps this critique when a later prompt shows it."""
    environment: BuiltIn | Name = DEFAULT_ENVIRONMENT
    """The stage applies to the tasks of this environment, which may be a key of `environments`."""
    families: tuple[str, ...] | None = None
    """Narrows the stage to these families."""
    max_turns: PositiveInt | None = None
    """Replies in one episode. By default 20 for an answer in `bash`, and otherwise 1."""
    tools: bool | None = None
    """Act through the chat template's own tool calls, in place of code blocks. By default, a stage of many
    turns does so in your own environment if that has `tools`, and does not in `sql` or `bash`."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens that the model may write in one episode."""
    max_episode_s: PositiveFloat = 1800
    """The most seconds that one episode's commands may take together."""
    episodes_at_once: PositiveInt | None = None
    """Episodes that one job keeps open. By default 32 more than the engine's concurrency, and at most 256."""

    @model_validator(mode="after")
    def _has_something_to_send(self) -> Self:
        if self.prompt is None and self.selects:
            raise complaint("prompt", "a selector needs one to show its candidates, such as `selector`.")
        if self.prompt is None and self.messages is None:
            raise complaint("prompt", "this key is required, unless `messages` names a conversation to send.")
        return self

    @model_validator(mode="after")
    def _choices_are_made_once_a_task(self) -> Self:
        if self.max_candidates and not self.selects:
            raise complaint("max_candidates", "only a selector has candidates. Add `output: choice`.")
        for key in ("when", "paired_with", "max_k") if self.selects else ():
            if getattr(self, key) is not None:
                raise complaint(key, "a selector makes one choice for the whole task. Remove this key.")
        if self.selects and self.many_turn:
            raise complaint("output", "a choice has one turn. Remove `max_turns`.")
        return self

    @model_validator(mode="after")
    def _critiques_take_one_turn(self) -> Self:
        if self.output == "critique" and self.many_turn:
            raise complaint("output", "a critique has one turn. Remove `max_turns`.")
        if self.tools and not self.many_turn:
            raise complaint("tools", "a call needs a turn after it. Add `max_turns`, such as 6.")
        if self.section and self.output != "critique":
            raise complaint("section", "only a critique is wrapped in a tag. Add `output: critique`.")
        return self

    @model_validator(mode="after")
    def _can_draw_more(self) -> Self:
        if self.max_k and self.max_k < self.k:
            raise complaint("max_k", f"it is the most samples in all, so it must be at least `k`, {self.k}.")
        if self.max_k and self.paired_with:
            raise complaint(
                "max_k", "a paired stage has one sample for each of its partner's. Remove this key."
            )
        if self.subtrees == "result" and self.output != "answer":
            raise complaint(
                "subtrees", "only an answer has a result. Move this key to the stage that answers."
            )
        return self

    @property
    def selects(self) -> bool:
        return self.output == "choice"

    @property
    def match_size(self) -> int:
        return self.max_candidates or DEFAULT_CANDIDATES

    @property
    def is_adaptive(self) -> bool:
        return (self.max_k or 0) > self.k

    @property
    def most_draws(self) -> int:
        return self.max_k or max(self.k, DEFAULT_MOST_DRAWS)

    @property
    def variable(self) -> str:
        return self.name.replace("-", "_")

    @property
    def turn_limit(self) -> int:
        return self.max_turns or (AGENT_TURNS[self.environment] if self._is_agent else 1)

    @property
    def many_turn(self) -> bool:
        return self._is_agent or self.turn_limit > 1

    @property
    def _is_agent(self) -> bool:
        """Its answer comes from an episode, even one of a single turn."""
        return self.output == "answer" and self.environment in AGENT_TURNS

    @property
    def temperatures(self) -> tuple[float, ...]:
        return self.temperature if isinstance(self.temperature, tuple) else (self.temperature,)

    @property
    def policy_temperature(self) -> float:
        """Online RL needs one temperature, and samples that differ."""
        return float((len(self.temperatures) == 1 and self.temperatures[0]) or 1)

    @property
    def usual_signal(self) -> str:
        """A critique has no reward of its own."""
        return "value" if self.output == "critique" else "reward"

    @property
    def is_scored_alone(self) -> bool:
        """Whether a reward function can score one of its replies."""
        return self.output == "answer" and not self.many_turn

    def applies_to(self, environment: str, family: str) -> bool:
        return environment == self.environment and (self.families is None or family in self.families)

    def sampling(self, index: int, format_stops: tuple[str, ...] = ()) -> Sampling:
        return Sampling(
            temperature=float(self.temperatures[index % len(self.temperatures)]),
            top_p=self.top_p,
            top_k=self.top_k,
            max_tokens=self.max_tokens,
            stop=tuple(dict.fromkeys(format_stops + self.stop)),
        )


class PairSet(Section):
    """Preference pairs from the groups of one stage."""

    name: Name
    """The exported file's name."""
    stage: str
    """The stage whose samples are compared."""
    signal: Literal["reward", "value"] = "reward"
    """A sample's own score, or the mean final reward below it."""
    within: Literal["prompt", "draft"] = "prompt"
    """`draft` also pairs fixes of one draft across its critiques, and marks those pairs."""
    max_per_group: PositiveInt = 2
    """The most pairs from one group, and the number that `max_k` draws for. For a selector, the most sets of
    candidates from one task."""
    min_margin: NonNegativeFloat = 0
    """The least difference in score. A difference of zero never pairs."""
    where: str | None = None
    """A Jinja expression over `margin`, `similarity`, `chosen` and `rejected` that a pair must
    [pass](exports.md#curating-pairs). It never changes what is sampled."""
    rejected: Literal["lowest", "hardest", "errors_first", "random"] = "lowest"
    """Prefer the lowest score, the nearest text by edit distance, answers that failed to run, or any."""
    true_verdict: bool = True
    """Where a group's critiques give verdicts, the chosen one's must be true of its draft."""
    confidence: Annotated[float, Field(ge=0, le=0.9999)] | None = None
    """For `signal: value`, by default 0.95: of groups whose members are truly equal, at most 5% yield a pair.
    With 0, any difference in the first `k` samples makes a pair, and no more are drawn."""

    @model_validator(mode="before")
    @classmethod
    def _values_need_confidence(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("signal") == "value" and given.get("confidence") is None:
            return given | {"confidence": DEFAULT_CONFIDENCE}
        return given

    @model_validator(mode="after")
    def _only_values_are_uncertain(self) -> Self:
        if self.confidence and self.signal != "value":
            raise complaint(
                "confidence", "a sample's own reward is certain. Remove this key or add `signal: value`."
            )
        if self.confidence and self.confidence < 0.5:
            raise complaint("confidence", "give at least 0.5, such as 0.95, or 0 to pair any difference.")
        return self


class Budget(Section):
    """What one round may spend on the train split. The first `k` of each group are drawn in any case."""

    samples: PositiveInt | None = None
    """The most samples, cached ones included."""
    tokens: PositiveInt | None = None
    """The most generated tokens, cached ones included."""

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if bool(self.samples) == bool(self.tokens):
            raise complaint("samples", "give either this or `tokens`.")
        return self

    @property
    def limit(self) -> int:
        return self.samples or self.tokens or 0
