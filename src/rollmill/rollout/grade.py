"""Executes a stage's answers, or reads its critiques."""

import functools
from collections.abc import Iterable, Iterator, Mapping

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.records import UNFINISHED_THOUGHT, Grade, Sample
from rollmill.core.task import Task
from rollmill.environments.registry import open_environment
from rollmill.prompts.critiques import read_critique
from rollmill.prompts.replies import Reply, parse_reply
from rollmill.rollout.stored import Shard
from rollmill.store.tables import write_rows


def grade_stage(shard: Shard, name: str, threads: int = 1) -> None:
    stage = shard.stage(name)
    tasks = shard.tasks() if stage.output == "answer" else {}
    grades = grade_samples(shard.config, stage, tasks, shard.samples(name, tokens=False), threads)
    write_rows(shard.stage_path(name, "grades"), Grade, grades)


def grade_samples(
    config: Config, stage: Stage, tasks: Mapping[str, Task], samples: Iterable[Sample], jobs: int = 1
) -> Iterator[Grade]:
    if stage.output == "critique":
        for sample in samples:
            reply = parse_reply(sample.text, sample.open_thought)
            verdict, sections = read_critique(reply.content)
            yield _grade_of(sample)(verdict=verdict, sections=sections, flags=_flags(reply))
        return
    with open_environment(stage.environment, config, jobs) as environment:
        revises = any(above.output == "answer" for above in ancestors(config, stage))
        extract = functools.lru_cache(1024)(environment.extract_revision if revises else environment.extract)
        blanks, attempts = [], []
        for sample in samples:
            reply = parse_reply(sample.text, sample.open_thought)
            blanks.append((_grade_of(sample), _flags(reply)))
            attempts.append(
                (tasks[sample.task_id], sample.answer if stage.many_turn else extract(reply.content))
            )
        outcomes = environment.grade(attempts)
    for (grade, flags), (_, answer), outcome in zip(blanks, attempts, outcomes, strict=True):
        yield grade(
            answer=answer,
            status=outcome.status,
            reward=outcome.reward,
            correct=outcome.correct,
            feedback=outcome.feedback,
            error=outcome.error,
            preview=outcome.preview,
            result_digest=outcome.result_digest,
            rule=outcome.rule,
            sqlite_version=outcome.sqlite_version,
            flags=[*flags, *outcome.flags],
        )


def _flags(reply: Reply) -> list[str]:
    return [UNFINISHED_THOUGHT] if reply.unfinished else []


def _grade_of(sample: Sample) -> functools.partial[Grade]:
    return functools.partial(
        Grade,
        task_id=sample.task_id,
        stage=sample.stage,
        group_id=sample.group_id,
        sample_id=sample.sample_id,
    )
