"""The rows of each export in the table, read task by task, so that no stored table need fit in memory."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

from rollmill.core.choices import Choice
from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.generation import Message, Segment
from rollmill.core.plan import RolloutSet
from rollmill.core.records import Credit, Grade, Prompt, Sample, before_curation, is_repeated, pair_id
from rollmill.core.soundness import advantages, deserves_approval, full_marks, group_size, misjudges
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.loader import Environments
from rollmill.environments.user_code import blaming
from rollmill.exports.pairs import candidate_sets, is_noise
from rollmill.exports.tokens import EPISODE_COLUMNS, IGNORED_LABEL, SIDES, packed_pair
from rollmill.prompts.conversation import messages_of
from rollmill.prompts.renderer import CHAT_FORMATS, Renderer
from rollmill.prompts.replies import open_thought, parse_reply
from rollmill.prompts.templates import StageTemplate, choice_variables
from rollmill.prompts.tools import EARLIER_THOUGHT, REASONING_FIELDS, TEMPLATE_KWARGS, Json, reasoning_of
from rollmill.rollout.credit import CreditAssignment
from rollmill.rollout.groups import ScoredSample, group_rewards, is_mixed
from rollmill.rollout.render import opening_messages
from rollmill.rollout.replay import as_sampled
from rollmill.rollout.shard import Shard, model_files, shards
from rollmill.rollout.tree import ByTask, task_trees
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows

ExportRow = dict[str, Any]

REPLY_COLUMNS = ("completion", "chosen", "rejected")


@dataclass(frozen=True, slots=True)
class Group:
    task: Task
    prompt: Prompt
    members: list[ScoredSample]

    def for_advantages(self, *, extra_draws: bool) -> "Group":
        rewards, sound = [each.score for each in self.members], [each.is_sound for each in self.members]
        first = sum(not each.sample.extra for each in self.members)
        end = group_size(rewards, sound, first, extra_draws=extra_draws)
        return replace(self, members=self.members[:end])


@dataclass(frozen=True)
class RowSource:
    """What one file's rows are made from."""

    config: Config
    tree: RolloutSet | None  # None for rows that need no sampling, and so have no model's files
    stage: Stage
    name: str = ""  # the file's
    counts: Counter[str] = field(default_factory=Counter)  # what a reader of the rows could not see

    @cached_property
    def renderer(self) -> Renderer:
        files = model_files(self.config, self.tree.round, self.stage.name).folder if self.tree else None
        return Renderer(self.config.models[self.stage.model], files)

    @cached_property
    def _full_marks(self) -> float:
        return full_marks(grade for shard in self.shards() for grade in shard.grades(self.stage.name))

    def may_imitate(self, member: ScoredSample) -> bool:
        grade = member.grade
        return member.is_sound and not (grade.correct_assumed and (grade.reward or 0) < self._full_marks)

    def shards(self) -> Iterable[Shard]:
        return shards(self.config, self.tree) if self.tree else ()

    def groups(self) -> Iterator[Group]:
        """Those of the tasks that may be trained on, without tokens."""
        config, stage = self.config, self.stage
        answering = [above for above in ancestors(config, stage) if above.output == "answer"]
        for shard in self.shards():
            prompts = ByTask(shard.prompts(stage.name))
            samples, credit = ByTask(shard.samples(stage.name, tokens=False)), ByTask(shard.credit())
            grades = [ByTask(shard.grades(each.name)) for each in (*answering, stage)]
            for task_id, task in shard.tasks().items():
                members = _members(
                    samples.take(task_id),
                    {grade.sample_id: grade for table in grades for grade in table.take(task_id)},
                    {row.sample_id: row for row in credit.take(task_id)},
                )
                for prompt in prompts.take(task_id):
                    if task.trainable and members[prompt.group_id] and not is_repeated(prompt.group_id):
                        yield Group(task, prompt, members[prompt.group_id])

    def measured(self, rows: Iterable[ExportRow]) -> Iterator[ExportRow]:
        """Lengths come from the engine's counts, which cost nothing; tokenising again would."""
        counts = self.counts
        for row in rows:
            if (length := row["sampled_tokens"]) is None:
                counts["unmeasured"] += 1
            else:
                counts["over_max_length"] += length > self.config.exports.max_length
                counts["longest"] = max(counts["longest"], length)
            if "label" in row:
                counts["desirable"] += row["label"]
            yield row


def _members(
    samples: list[Sample], grades: Mapping[str, Grade], credits: Mapping[str, Credit]
) -> dict[str, list[ScoredSample]]:
    by_group = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.index):
        credit = credits[sample.sample_id]
        draft = grades.get(credit.draft_id or "")
        score = credit.value if credit.reward is None else credit.reward  # a critique has only a value
        member = ScoredSample(sample, grades[sample.sample_id], credit, score, deserves_approval(draft))
        if sample.finish_reason != "content_filter":  # the model did not write it
            by_group[sample.group_id].append(member)
    return by_group


def trainable_tasks(config: Config) -> Iterator[Task]:
    stored = read_rows(Layout(config.output).tasks, Task)
    return (task for task in stored if task.split == TRAIN_SPLIT and task.trainable)


def template_column(config: Config, stage: Stage) -> ExportRow:
    """What a trainer must give the chat template to render the stage's prompts, if anything."""
    arguments = config.models[stage.model].chat_template_kwargs
    return {TEMPLATE_KWARGS: arguments} if arguments else {}


def _assistant(text: str) -> list[Message]:
    return [{"role": "assistant", "content": text}]


def _written(sample: Sample, prompt: Prompt, renderer: Renderer) -> list[Json]:
    """What followed the prompt, through the model's last reply."""
    if sample.turns is None:
        return [{"role": "assistant", "content": sample.text}]
    last = max((at for at, turn in enumerate(sample.turns) if turn.role == "assistant"), default=-1)
    return messages_of(sample.turns[: last + 1], renderer, sample.open_thought, with_tools=bool(prompt.tools))


def _origin(task: Task, prompt: Prompt) -> ExportRow:
    """The columns that trace a row back to the stored tree, and any tools, as TRL reads them."""
    return {
        **({"tools": prompt.tool_specs} if prompt.tools else {}),
        "task_id": task.task_id,
        "family": task.family,
        "stage": prompt.stage,
        "group_id": prompt.group_id,
    }


def _sampled_tokens(*samples: Sample) -> int | None:
    """The first sample's prompt and the longest reply, as the engine counted them."""
    prompt = samples[0].prompt_tokens
    replies = [sample.completion_tokens for sample in samples if sample.completion_tokens is not None]
    return prompt + max(replies) if prompt is not None and replies else None


def pair_rows(source: RowSource) -> Iterator[ExportRow]:
    (rules,) = (each for each in source.config.pairs if each.name == source.name)
    counts = [each for shard in source.shards() for each in shard.pair_yield(rules.name)]
    left_out = {name: sum(getattr(each, name) for each in counts) for name in ("filtered", "dropped")}
    source.counts.update({name: count for name, count in left_out.items() if count})
    if source.stage.selects:
        stored = {pair.pair_id for shard in source.shards() for pair in shard.pairs(rules.name)}
        return source.measured(_choice_rows(source, rules.max_per_group, stored))
    found = sum(before_curation(asdict(each)) for each in counts)
    withheld = is_noise(rules, found, sum(each.chance_pairs for each in counts))
    source.counts.update({"withheld": sum(each.pairs for each in counts)} if withheld else {})
    rows = iter(()) if withheld else _stored_pairs(source)
    return rows if source.stage.many_turn else source.measured(rows)  # the trainer of episodes cuts nothing


def _stored_pairs(source: RowSource) -> Iterator[ExportRow]:
    stage, renderer = source.stage.name, source.renderer
    won, lost = EPISODE_COLUMNS if source.stage.many_turn else SIDES
    for shard in source.shards():
        tables: list[ByTask[Any]] = [
            ByTask(shard.pairs(source.name)),
            ByTask(shard.prompts(stage)),
            ByTask(shard.samples(stage, tokens=False)),
        ]
        for task_id, task in shard.tasks().items():
            pairs, task_prompts, task_samples = (table.take(task_id) for table in tables)
            prompts = {prompt.group_id: prompt for prompt in task_prompts}
            samples = {sample.sample_id: sample for sample in task_samples}
            for pair in pairs if task.trainable else ():
                prompt, chosen, rejected = (
                    prompts[pair.group_id],
                    samples[pair.chosen_id],
                    samples[pair.rejected_id],
                )
                yield {
                    "prompt": prompt.conversation,
                    won: _written(chosen, prompt, renderer),
                    lost: _written(rejected, prompt, renderer),
                    **_origin(task, prompt),
                    "pair_id": pair.pair_id,
                    "margin": pair.margin,
                    "chosen_id": pair.chosen_id,
                    "rejected_id": pair.rejected_id,
                    "chosen_score": pair.chosen_score,
                    "rejected_score": pair.rejected_score,
                    "chosen_leaves": pair.chosen_leaves,
                    "rejected_leaves": pair.rejected_leaves,
                    "chosen_draws": pair.chosen_draws,
                    "chosen_total": pair.chosen_total,
                    "rejected_draws": pair.rejected_draws,
                    "rejected_total": pair.rejected_total,
                    "cross_prompt": pair.cross_prompt,
                    "sampled_tokens": _sampled_tokens(chosen, rejected),
                }


def sft_rows(source: RowSource) -> Iterator[ExportRow]:
    most = source.config.exports.sft_per_group
    return source.measured(_choice_rows(source, most) if source.stage.selects else _best_rows(source, most))


def _best_rows(source: RowSource, per_group: int) -> Iterator[ExportRow]:
    for group in source.groups():
        good = [member for member in group.members if _is_good(member) and source.may_imitate(member)]
        good.sort(key=lambda member: (-member.score, bool(member.grade.fragile), -member.credit.value))
        for member in _distinct(good)[:per_group]:
            yield from _completions(group, member, source.renderer, clean_only=True)


def kto_rows(source: RowSource) -> Iterator[ExportRow]:
    """A good reply that was cut off or flagged gets no row: it should be neither imitated nor punished."""
    for group in source.groups():
        for member in _distinct(e for e in group.members if source.may_imitate(e) or not _is_good(e)):
            label = _is_good(member)
            rows = _completions(group, member, source.renderer, clean_only=label)
            yield from source.measured(row | {"label": label} for row in rows)


def _is_good(member: ScoredSample) -> bool:
    """A rewarded right answer, or a critique that led to some reward and did not misjudge its draft."""
    if member.credit.reward is not None:
        return bool(member.grade.correct) and member.credit.reward > 0
    return member.credit.value > 0 and not misjudges(member.grade.verdict, member.draft_correct)


def _distinct(members: Iterable[ScoredSample]) -> list[ScoredSample]:
    first: dict[tuple[str, ...], ScoredSample] = {}
    for member in members:
        replies = [turn.content for turn in member.sample.turns or () if turn.role == "assistant"]
        first.setdefault((*replies, member.sample.text), member)
    return list(first.values())


def _completions(
    group: Group, member: ScoredSample, renderer: Renderer, *, clean_only: bool
) -> Iterator[ExportRow]:
    sample = member.sample
    for prompt, reply, is_clean in _replies(group, member, renderer):
        if is_clean if clean_only else reply["content"].strip() or len(reply) > 2:
            yield {
                "prompt": prompt,
                "completion": [reply],
                **_origin(group.task, group.prompt),
                "sample_id": sample.sample_id,
                "score": member.score,
                "sampled_tokens": _sampled_tokens(sample) if sample.turns is None else None,
            }


def _replies(
    group: Group, member: ScoredSample, renderer: Renderer
) -> Iterator[tuple[list[Json], Json, bool]]:
    """An episode gives a row for each reply, so that no trainer needs a mask from the chat template.

    A reply is clean if it is not empty, and if none of its calls was a mistake.
    """
    sample, history = member.sample, list[Json](group.prompt.conversation)
    if sample.turns is None:
        yield history, _assistant(sample.text)[0], True
        return
    starts = [at for at, turn in enumerate(sample.turns) if turn.role == "assistant"]
    for start, end in itertools.pairwise([*starts, None]):
        said, *results = turns = sample.turns[start:end]
        is_clean = bool(said.content.strip()) and not any(each.mistake for each in results)
        for message in messages_of(turns, renderer, sample.open_thought, with_tools=bool(group.prompt.tools)):
            if message["role"] == "assistant":
                yield _stable_history(history, message, group.prompt.tool_specs, renderer), message, is_clean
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


def _choice_rows(source: RowSource, sets: int, pairs: Container[str] | None = None) -> Iterator[ExportRow]:
    """A selector's rows are written from sets of candidates, and hold no sample of its own.

    They are the `pairs` that have these ids, or else SFT rows.
    """
    config, stage, renderer = source.config, source.stage, source.renderer
    template, chat_format = StageTemplate(stage), config.models[stage.model].chat_format
    for tree in (tree for shard in source.shards() for tree in task_trees(shard, ancestors(config, stage))):
        task = tree.task
        if not (task.trainable and stage.applies_to(task.environment, task.family)):
            continue
        for offered in candidate_sets(CreditAssignment(tree), sets, config.seed):
            ids = [each.sample_id for each in offered.shown]
            own = pair_id(source.name, offered.right.sample_id, offered.rival.sample_id, *ids)
            if pairs is not None and own not in pairs:
                continue
            candidates = [each.shown for each in offered.shown]
            messages = template.messages(choice_variables(task, chat_format, candidates))
            text = renderer.render(messages)
            right, wrong = (
                as_sampled(Choice(offered.reply(each)), open_thought(text))
                for each in (offered.right, offered.rival)
            )
            replies: ExportRow = {"completion": _assistant(right)}
            if pairs is not None:
                replies = {
                    "chosen": _assistant(right),
                    "rejected": _assistant(wrong),
                    "pair_id": own,
                    "margin": offered.margin,
                    "chosen_id": offered.right.sample_id,
                    "rejected_id": offered.rival.sample_id,
                }
            yield {
                "prompt": messages,
                **replies,
                "task_id": task.task_id,
                "family": task.family,
                "stage": stage.name,
                "candidates": ids,
                "sampled_tokens": len(renderer.encode(text + right)) if renderer.has_tokenizer else None,
            }


def advantage_rows(source: RowSource) -> Iterator[ExportRow]:
    """A row for each training sequence: token ids, a loss mask, log-probabilities and the advantage."""
    settings, counts = source.config.exports, source.counts
    # With their tokens, and in the order of the groups. They are read one by one, being large.
    remaining = (each for shard in source.shards() for each in shard.samples(source.stage.name))
    for group in (each.for_advantages(extra_draws=settings.extra_draws) for each in source.groups()):
        is_constant = not is_mixed(group.members)
        counts.update(groups=1, constant_groups=int(is_constant))
        if settings.drop_constant_groups and is_constant:
            continue
        yield from group_rows(source, group, remaining, source.renderer)


def group_rows(
    source: RowSource, group: Group, remaining: Iterator[Sample], renderer: Renderer
) -> Iterator[ExportRow]:
    """`remaining` gives the members with their tokens, in order, perhaps among others."""
    one_turn = group.members[0].sample.turns is None
    prompt_ids = renderer.encode(group.prompt.text) if one_turn else []
    weights = advantages(group_rewards(group.members), scale=source.config.exports.scale_advantages)
    for member, advantage in zip(group.members, weights, strict=True):
        sample = next(each for each in remaining if each.sample_id == member.sample.sample_id)
        sequences = [_one_turn(sample, prompt_ids, renderer)] if one_turn else sample.segments or []
        segments = [segment for segment in sequences if any(segment.loss_mask)]
        retokenized = bool(segments) and _lacked_ids(sample, renderer)
        source.counts.update(samples_without_tokens=int(not segments), retokenized_samples=int(retokenized))
        with_tools = bool(group.prompt.tools)
        turns = messages_of(sample.turns or (), renderer, sample.open_thought, with_tools=with_tools)
        for position, segment in enumerate(segments):
            yield {
                **_origin(group.task, group.prompt),
                "sample_id": sample.sample_id,
                "segment": position,
                "segments": len(segments),
                "messages": []
                if position
                else [*group.prompt.conversation, *(turns or _assistant(sample.text))],
                "reward": member.score,
                "sound": member.is_sound,
                "advantage": advantage,
                "token_ids": segment.token_ids,
                "loss_mask": segment.loss_mask,
                "logprobs": segment.logprobs,
                "retokenized": retokenized,
                "temperature": sample.temperature,
                "finish_reason": sample.finish_reason,
                "patch": (sample.answer or "") if group.task.shown.answer_name == "patch" else None,
                **({} if one_turn and not source.stage.messages else _for_sft(segment)),
            }


def _for_sft(segment: Segment) -> ExportRow:
    """Without these columns, TRL's SFT would learn all of `messages`: observations, and a row's own turns."""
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


def prompt_rows(source: RowSource) -> Iterator[ExportRow]:
    """Each distinct prompt, with the signals by which its samples differed, and what `TaskRewarder` reads."""
    revises = any(above.output == "answer" for above in ancestors(source.config, source.stage))
    for group in source.groups():
        by_reward = group.for_advantages(extra_draws=False).members
        scored = {"reward": by_reward, "value": [replace(e, score=e.credit.value) for e in by_reward]}
        yield {
            "prompt": group.prompt.conversation,
            **_origin(group.task, group.prompt),
            **{f"mixed_{signal}": is_mixed(members) for signal, members in scored.items()},
            "revises": revises,
            "open_thought": open_thought(group.prompt.text),
            **({} if source.stage.is_scored_alone else {"online_only": True}),
        }


def gold_rows(source: RowSource) -> Iterator[ExportRow]:
    """A first stage's prompts with right replies, for a cold start. Tasks that no stage samples serve too."""
    config, stage = source.config, source.stage
    with Environments.of(config) as environments:
        environment = environments[stage.environment]
        for task in trainable_tasks(config):
            first = (config.stages_for(task.environment, task.family) or [stage])[0]
            if task.environment != stage.environment or first != stage:
                continue
            with blaming(environment, "solution", f"task '{task.task_id}'"):
                reply = environment.solution(task)
            if reply:
                yield {
                    "prompt": opening_messages(config, task, stage=stage),
                    "completion": _assistant(str(reply)),
                    "task_id": task.task_id,
                    "family": task.family,
                    "stage": stage.name,
                }


def string_rows(source: RowSource, rows: Iterable[ExportRow]) -> Iterator[ExportRow]:
    """For a trainer whose own chat template would give other tokens.

    Trainers let the tokenizer put BOS before a string, so a prompt is written without its own.
    """
    renderer, model = source.renderer, source.config.models[source.stage.model]
    if renderer.has_tokenizer:
        added = renderer.files.added_opening
    else:
        added = CHAT_FORMATS[model.chat_format].bos if model.chat_format else ""
    for row in rows:
        prompt, tools = row["prompt"], row.get("tools")
        replies = {key: renderer.continuation(prompt, row[key], tools) for key in REPLY_COLUMNS if key in row}
        columns = {key: value for key, value in row.items() if key not in ("tools", TEMPLATE_KWARGS)}
        yield columns | {"prompt": renderer.render(prompt, tools).removeprefix(added)} | replies


def masked_rows(source: RowSource, rows: Iterable[ExportRow]) -> Iterator[ExportRow]:
    return (row | packed_pair(source.renderer, row) for row in rows)


def comparison_rows(source: RowSource, rows: Iterable[ExportRow]) -> Iterator[ExportRow]:
    """Pairs as the Tinker cookbook's `ComparisonBuilderFromJsonl` reads them."""
    for row in rows:
        sides = {"completion_A": row["chosen"], "completion_B": row["rejected"]}
        ids = {key: row[key] for key in ("task_id", "pair_id", "chosen_id", "rejected_id")}
        yield {"comparison": {"prompt_conversation": row["prompt"], **sides}, "label": "A", **ids}
