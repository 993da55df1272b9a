"""What the models behind a chat API have cost, and what a reader should know about their samples."""

from collections.abc import Iterator, Sequence

from rollmill.core.config import Config
from rollmill.core.config.models import Model
from rollmill.core.task import TRAIN_SPLIT
from rollmill.engines.fetching import server_fingerprint
from rollmill.exports.paths import no_token_ids, opening_stages
from rollmill.report.figures import Bill, TreeFigures
from rollmill.report.wording import counted
from rollmill.store.accounts import account_file, read_account
from rollmill.store.layout import Layout


def bills(config: Config) -> list[Bill]:
    """Names for one and the same model share an account, which is listed under the first."""
    found: dict[str, Bill] = {}
    for name in dict.fromkeys(stage.model for stage in config.stages):
        if (model := config.models[name]).is_chat and (key := server_fingerprint(model)) not in found:
            account = read_account(account_file(Layout(config.output).spending, key))
            found[key] = Bill(
                model=name,
                requests=account.requests,
                input_tokens=account.input_tokens,
                output_tokens=account.output_tokens,
                uncounted=account.uncounted,
                cost=account.cost(model.price) if model.price else None,
                dropped=sorted(account.dropped),
            )
    return list(found.values())


def same_account(billed: Model, other: Model) -> bool:
    return other.is_chat and server_fingerprint(other) == server_fingerprint(billed)


def chat_notes(config: Config, trees: Sequence[TreeFigures], billed: Sequence[Bill]) -> Iterator[str]:
    for bill in (each for each in billed if each.dropped):
        fields = ", ".join(f"`{field}`" for field in bill.dropped)
        yield f"The API of models.{bill.model} would not take {fields}, which its requests left out."
    for stage in config.stages:
        own = [each for tree in trees for each in tree.stages if each.stage == stage.name]
        if refused := sum(each.finish_reasons.get("content_filter", 0) for each in own):
            yield (
                f"A content filter refused {counted(refused, 'sample')} of '{stage.name}'. "
                "A refusal scores zero and is in no export."
            )
        if not (config.models[stage.model].is_chat and TRAIN_SPLIT in config.splits):
            continue
        is_usual = stage.many_turn or (stage.k > 1 and stage in opening_stages(config))
        lacking = ["groups"] * (is_usual and config.exports.groups is None)
        if lacking := lacking + ["rendered strings"] * config.exports.rendered:
            yield f"{no_token_ids(stage)} So it exports no {' or '.join(lacking)}."
