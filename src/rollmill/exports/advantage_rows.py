"""Groups for policy-gradient training: token ids, loss masks, log-probabilities and advantages."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress

from rollmill.core.config.exports import Exports
from rollmill.core.episode import Segment
from rollmill.core.records import Sample
from rollmill.exports.advantages import advantages
from rollmill.exports.stored_groups import ExportRow, Group, assistant, origin
from rollmill.exports.tokens import IGNORED_LABEL
from rollmill.prompts.conversation import messages_of
from rollmill.prompts.renderer import Renderer
from rollmill.rollout.group_rewards import group_rewards, is_mixed, is_sound


def advantage_rows(
    groups: Iterable[Group],
    whole: Iterable[Sample],
    renderer: Renderer,
    settings: Exports,
    counts: Counter[str],
) -> Iterator[ExportRow]:
    """A row for each training sequence. Adds to `counts` what a reader of the rows could not see.

    `whole` has the samples with their tokens, in the same order. They are read one by one, being large.
    """
    remaining = iter(whole)
    for group in (each.for_advantages(extra_draws=settings.extra_draws) for each in groups):
        is_constant = not is_mixed(group.members)
        counts.update(groups=1, constant_groups=int(is_constant))
        if settings.drop_constant_groups and is_constant:
            continue
        one_turn = group.members[0].sample.turns is None
        prompt_ids = renderer.encode(group.prompt.text) if one_turn else []
        weights = advantages(group_rewards(group.members), scale=settings.scale_advantages)
        for member, advantage in zip(group.members, weights, strict=True):
            sample = next(each for each in remaining if each.sample_id == member.sample.sample_id)
            sequences = [_one_turn(sample, prompt_ids, renderer)] if one_turn else sample.segments or []
            segments = [segment for segment in sequences if any(segment.loss_mask)]
            retokenized = bool(segments) and _lacked_ids(sample, renderer)
            counts.update(samples_without_tokens=int(not segments), retokenized_samples=int(retokenized))
            with_tools = bool(group.prompt.tools)
            turns = messages_of(sample.turns or (), renderer, sample.open_thought, with_tools=with_tools)
            for position, segment in enumerate(segments):
                yield {
                    **origin(group.task, group.prompt),
                    "sample_id": sample.sample_id,
                    "segment": position,
                    "segments": len(segments),
                    "messages": []
                    if position
                    else [*group.prompt.messages, *(turns or assistant(sample.text))],
                    "reward": member.score,
                    "sound": is_sound(member),
                    "advantage": advantage,
                    "token_ids": segment.token_ids,
                    "loss_mask": segment.loss_mask,
                    "logprobs": segment.logprobs,
                    "retokenized": retokenized,
                    "temperature": sample.temperature,
                    "finish_reason": sample.finish_reason,
                    "patch": (sample.answer or "") if group.task.repo else None,
                    **({} if one_turn else _for_sft(segment)),
                }


def _for_sft(segment: Segment) -> ExportRow:
    """Without these columns, TRL's SFT would learn an episode's `messages`, observations included."""
    masked = zip(segment.token_ids, segment.loss_mask, strict=True)
    return {
        "input_ids": segment.token_ids,
        "labels": [token if bit else IGNORED_LABEL for token, bit in masked],
    }


def _lacked_ids(sample: Sample, renderer: Renderer) -> bool:
    """An episode shows it in its mask: a server's own ids would hold the token that ended each reply."""
    if sample.turns is None:
        return sample.token_ids is None
    segments = sample.segments or []
    if any(segment.logprobs is not None for segment in segments):
        return False
    learned = [token for segment in segments for token in compress(segment.token_ids, segment.loss_mask)]
    replies = renderer.encode_batch([turn.content for turn in sample.turns if turn.role == "assistant"])
    return learned == [token for reply in replies for token in reply]


def _one_turn(sample: Sample, prompt_ids: list[int], renderer: Renderer) -> Segment:
    reply_ids, logprobs = sample.token_ids, sample.logprobs
    if reply_ids is None:  # the server gave only text
        ending = renderer.reply_ending if sample.finish_reason == "stop" else ""
        reply_ids, logprobs = renderer.encode(sample.text + ending), None
    return Segment(
        token_ids=prompt_ids + reply_ids,
        loss_mask=[0] * len(prompt_ids) + [1] * len(reply_ids),
        logprobs=None if logprobs is None else [0.0] * len(prompt_ids) + logprobs,
    )
