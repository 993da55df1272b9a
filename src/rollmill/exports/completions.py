"""Rows of a prompt and one completion: the best samples for SFT, and labelled samples for KTO."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from rollmill.core.soundness import ends_well, misjudges
from rollmill.exports.stored_groups import ExportRow, Group, assistant, origin, sampled_tokens
from rollmill.prompts.conversation import messages_of
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import parse_reply
from rollmill.prompts.tools import EARLIER_THOUGHT, REASONING_FIELDS, Json, reasoning_of
from rollmill.rollout.pairing import ScoredSample


def sft_rows(groups: Iterable[Group], per_group: int, renderer: Renderer) -> Iterator[ExportRow]:
    for group in groups:
        good = [member for member in group.members if _is_good(member) and _is_complete(member)]
        good.sort(key=lambda member: (-member.score, bool(member.grade.fragile), -member.credit.value))
        for member in _distinct(good)[:per_group]:
            yield from _rows(group, member, renderer, complete_only=True)


def kto_rows(groups: Iterable[Group], renderer: Renderer) -> Iterator[ExportRow]:
    """A good reply that was cut off or flagged gets no row: it should be neither imitated nor punished."""
    for group in groups:
        for member in _distinct([each for each in group.members if _is_complete(each) or not _is_good(each)]):
            label = _is_good(member)
            yield from (row | {"label": label} for row in _rows(group, member, renderer, complete_only=label))


def _is_good(member: ScoredSample) -> bool:
    """A rewarded right answer, or a critique that led to some reward and did not misjudge its draft."""
    if member.credit.reward is not None:
        return bool(member.grade.correct) and member.credit.reward > 0
    return member.credit.value > 0 and not misjudges(member.grade.verdict, member.draft_correct)


def _is_complete(member: ScoredSample) -> bool:
    """A flag casts doubt on the whole sample. Otherwise, an episode's replies are judged one by one."""
    sample = member.sample
    return not member.grade.flags and (
        sample.turns is not None or ends_well(sample.text, sample.finish_reason)
    )


def _distinct(members: Iterable[ScoredSample]) -> list[ScoredSample]:
    first: dict[tuple[str, ...], ScoredSample] = {}
    for member in members:
        replies = [turn.content for turn in member.sample.turns or () if turn.role == "assistant"]
        first.setdefault((*replies, member.sample.text), member)
    return list(first.values())


def _rows(
    group: Group, member: ScoredSample, renderer: Renderer, *, complete_only: bool
) -> Iterator[ExportRow]:
    sample = member.sample
    for prompt, reply, is_sound in _replies(group, member, renderer):
        if is_sound if complete_only else reply["content"].strip() or len(reply) > 2:
            yield {
                "prompt": prompt,
                "completion": [reply],
                **origin(group.task, group.prompt),
                "sample_id": sample.sample_id,
                "score": member.score,
                "sampled_tokens": sampled_tokens(sample) if sample.turns is None else None,
            }


def _replies(
    group: Group, member: ScoredSample, renderer: Renderer
) -> Iterator[tuple[list[Json], Json, bool]]:
    """An episode gives a row for each reply, so that no trainer needs a mask from the chat template.

    A reply is sound if it was not cut off, and if none of its calls was a mistake.
    """
    sample, history = member.sample, list[Json](group.prompt.messages)
    if sample.turns is None:
        yield history, assistant(sample.text)[0], ends_well(sample.text, sample.finish_reason)
        return
    starts = [at for at, turn in enumerate(sample.turns) if turn.role == "assistant"]
    for start, end in itertools.pairwise([*starts, None]):
        said, *results = turns = sample.turns[start:end]
        is_sound = ends_well(said.content, said.finish_reason) and not any(each.mistake for each in results)
        for message in messages_of(turns, renderer, sample.open_thought, with_tools=bool(group.prompt.tools)):
            if message["role"] == "assistant":
                yield _stable_history(history, message, group.prompt.tool_specs, renderer), message, is_sound
            history = [*history, message]


def _stable_history(
    history: list[Json], reply: Json, tools: Sequence[Json], renderer: Renderer
) -> list[Json]:
    """Some templates, such as gpt-oss's, drop earlier thoughts once a reply follows them. TRL would then
    score all from the first thought on, observations included. So the thoughts go where it does not look."""
    before, whole = (
        renderer.render(each, tools, add_generation_prompt=False) for each in (history, [*history, reply])
    )
    observed_at = before.rfind(history[-1]["content"].strip())  # what closes the last turn may differ
    if whole.startswith(before[:observed_at]):
        return history
    return [_with_thought_aside(each) if each["role"] == "assistant" else each for each in history]


def _with_thought_aside(message: Json) -> Json:
    """A thought inside the content could not be put back, and is dropped."""
    kept = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if thought := reasoning_of(message):
        return kept | {EARLIER_THOUGHT: thought}
    return kept | {"content": parse_reply(message["content"]).content}
