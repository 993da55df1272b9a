"""Writes what finished trees say: credit, trajectories, pairs and a held-out split's predictions.

All of it comes from one reading of the stored tables, a task at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.plan import RolloutSet
from rollmill.core.progress import say
from rollmill.core.records import Credit, Leaf, NodeResult, Pair, PairYield, TaskScore
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.loader import Environments
from rollmill.exports.pairs import PairBuilder
from rollmill.rollout.credit import CreditAssignment
from rollmill.rollout.shard import Shard, shards
from rollmill.rollout.tree import TaskTree, task_trees
from rollmill.store.atomic import write_jsonl_by_task, write_text
from rollmill.store.layout import Layout
from rollmill.store.tables import TableWriter, read_rows, task_ids, write_rows
from rollmill.tasks.corrections import PairName, dropped_pairs


def write_credit(config: Config, tree: RolloutSet, *, trajectories: Path | None = None) -> None:
    answers: dict[str, str] = {}
    corrections = config.audit.corrections if tree.split == TRAIN_SPLIT else None
    to_drop, dropped = dropped_pairs(corrections) if corrections else set(), set[PairName]()

    def lines(environments: Environments) -> Iterator[dict[str, object]]:
        for shard in shards(config, tree):
            for assignment, scores in _credit_shard(shard, environments, to_drop, dropped):
                if tree.split != TRAIN_SPLIT and (answer := _final_answer(assignment.tree, scores)):
                    answers[assignment.tree.task.task_id] = answer
                if assignment.leaves:
                    yield _trajectories(assignment, scores)

    layout = Layout(config.output)
    with Environments.of(config) as environments:
        path = trajectories or layout.trajectories(tree.name)
        write_jsonl_by_task(path, lines(environments), task_ids(layout.tasks))
        _write_predictions(config, tree, environments, answers)
    if absent := sorted(map(str, to_drop - dropped)):
        say(
            f"{corrections}: {tree.name} lacks {len(absent):,} of the {len(to_drop):,} pairs to drop, "
            f"such as {absent[0]}. It may be of another round, or gone since a setting changed."
        )


def _credit_shard(
    shard: Shard, environments: Environments, to_drop: set[PairName], dropped: set[PairName]
) -> Iterator[tuple[CreditAssignment, list[TaskScore]]]:
    """Writes the shard's tables as its tasks pass, and adds to `dropped`."""
    config = shard.config
    pair_sets = config.pairs if shard.tree.split == TRAIN_SPLIT else ()
    with ExitStack() as tables:
        all_nodes = tables.enter_context(TableWriter(shard.tree_path("standings"), NodeResult))
        all_leaves = tables.enter_context(TableWriter(shard.tree_path("leaves"), Leaf))
        all_credit = tables.enter_context(TableWriter(shard.tree_path("credit"), Credit))
        all_scores = tables.enter_context(TableWriter(shard.tree_path("scores"), TaskScore))
        all_pairs = {
            PairBuilder(rules, config.seed, to_drop): tables.enter_context(
                TableWriter(shard.pair_path(rules.name, "pairs"), Pair)
            )
            for rules in pair_sets
        }
        for tree in task_trees(shard, config.stages):
            assignment = CreditAssignment(tree)
            scores = list(assignment.scores(votes=environments[tree.task.environment].votes))
            all_nodes.add(assignment.by_path.values())
            all_leaves.add(assignment.leaves)
            all_credit.add(assignment.credit)
            all_scores.add(scores)
            for builder, table in all_pairs.items() if tree.task.trainable else ():
                table.add(builder.pairs_of(assignment))
            yield assignment, scores
    for builder in all_pairs:
        dropped |= builder.dropped
        write_rows(shard.pair_path(builder.rules.name, "pair_yield"), PairYield, [builder.pair_yield()])


def _trajectories(assignment: CreditAssignment, scores: Sequence[TaskScore]) -> dict[str, object]:
    """A task's line, with an entry for each leaf."""
    tree, task = assignment.tree, assignment.tree.task
    steps = {credit.sample_id: _step(tree, credit) for credit in assignment.credit}
    chosen = [score.chosen_id for score in scores if score.chosen_id]
    paths = [leaf.path for leaf in assignment.leaves if leaf.final_id in chosen]
    return {
        "task_id": task.task_id,
        "family": task.family,
        "db_id": task.shown.subject,
        "question": task.question,
        "evidence": task.shown.hint,
        "trajectories": [
            {
                "path": leaf.path,
                "answer": tree.grades[leaf.final_id].answer if leaf.final_id else None,
                "reward": leaf.reward,
                "correct": leaf.correct,
                "steps": [steps[sample_id] for sample_id in leaf.sample_ids],
            }
            for leaf in assignment.leaves
        ],
        **({"chosen": paths[0]} if paths else {}),
    }


def _step(tree: TaskTree, credit: Credit) -> dict[str, object]:
    sample, grade = tree.samples[credit.sample_id], tree.grades[credit.sample_id]
    step: dict[str, object] = {
        "stage": sample.stage,
        "sample_id": sample.sample_id,
        "temperature": sample.temperature,
        "text": sample.text,
        "finish_reason": sample.finish_reason,
        "value": credit.value,
    }
    if any(stage.name == sample.stage and stage.output == "critique" for stage in tree.stages):
        return step | {"verdict": grade.verdict, "sections": grade.sections}
    step |= {
        "answer": grade.answer,
        "status": grade.status,
        "feedback": grade.feedback,
        "reward": grade.reward,
    }
    return step if sample.turns is None else step | {"turns": sample.turns}


def _final_answer(tree: TaskTree, scores: Sequence[TaskScore]) -> str | None:
    """The one that the selector chose, or that won the vote."""
    winner_id = next((score.chosen_id or score.voted_id for score in scores if score.is_final), None)
    winner = tree.grades[winner_id] if winner_id else None
    # An official grader may run an answer with no guard, so it must never see one that we refused.
    return winner.answer if winner and winner.status not in ("refused", "no_sql") else None


def _write_predictions(
    config: Config, tree: RolloutSet, environments: Environments, answers: Mapping[str, str]
) -> None:
    """As a benchmark's own grader reads them, with an entry for every question of a file."""
    layout = Layout(config.output)
    for name in dict.fromkeys(stage.environment for stage in config.stages):
        formats = environments[name].prediction_formats
        for source, paths in layout.predictions(config, tree, formats) if formats else ():
            questions = [
                task
                for task in read_rows(layout.questions, Task)
                if task.split == tree.split and Path(task.source) == source
            ]
            own = {
                t.task_id: answers[t.task_id]
                for t in questions
                if t.environment == name and t.task_id in answers
            }
            for path, text_of in zip(paths, formats.values(), strict=True):
                write_text(path, text_of(questions, own))
