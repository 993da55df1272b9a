"""Which stages can share one copy of their weights. Jobs and their GPUs are planned by this.

It takes a model's settings and its adapter, so a run fetches those first. Until then they are taken to fit.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollmill.core.config.models import LORA_RANKS, Model
from rollmill.core.config.stages import Stage
from rollmill.core.errors import RollmillError
from rollmill.core.plan import Plan, Round
from rollmill.engines import adapters
from rollmill.engines.fetching import adapter_at_hand, fetch_adapter, fetch_template, template_at_hand


def held_models(plan: Plan, round_: Round, stages: Sequence[Stage], asked: Sequence[str] = ()) -> list[Model]:
    """One model for each copy of weights that these stages need in a round, or that is `asked`."""
    held = {sharing_key(plan, round_, stage): plan.config.models[stage.model] for stage in stages}
    for model in (plan.config.models[name] for name in asked):
        if model.loads_weights:
            held.setdefault((model.sharing_key, None), model)
    return list(held.values())


def sharing_key(plan: Plan, round_: Round, stage: Stage) -> tuple[str, str | None]:
    """Equal for stages that are at most different adapters on one model."""
    model, rank = plan.config.models[stage.model], plan.trained_rank(round_, stage)
    with suppress(RollmillError):  # the job that reads these files names their fault
        if rank is None or (rank and not _stays_an_adapter(model, rank)):
            return model.sharing_key, stage.name
        adapter = model.engine == "transformers" and adapter_at_hand(model)
        if adapter and not adapters.is_plain(adapter):
            return model.sharing_key, str(adapter)
    return model.sharing_key, None


def _stays_an_adapter(model: Model, trained_rank: int) -> bool:
    if (folder := template_at_hand(model)) and not adapters.is_adaptable(Path(folder)):
        return False
    adapter = adapter_at_hand(model)
    return not adapter or (
        adapters.is_plain(adapter) and adapters.rank(adapter) + trained_rank <= LORA_RANKS[-1]
    )


def fetch_for_planning(plan: Plan) -> None:
    """Files that came only during the run would make its jobs plan differently than it did."""
    for stage in plan.config.stages:
        model = plan.config.models[stage.model]
        is_trained = any(plan.trained_rank(round_, stage) for round_ in plan.rounds)
        with suppress(RollmillError):  # only a run that samples needs them, and its fetching says why not
            if is_trained:
                fetch_template(model)
            if model.adapter and (is_trained or model.engine == "transformers"):
                fetch_adapter(model)
