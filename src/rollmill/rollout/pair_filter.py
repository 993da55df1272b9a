"""A pair set's `where`: what it sees of a pair, and its check before a run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields

import jinja2
from jinja2 import meta, nodes

from rollmill.core.config import Config
from rollmill.core.config.stages import PairSet
from rollmill.core.errors import ConfigError, suggest
from rollmill.core.records import Status, Verdict
from rollmill.prompts.templates import check_comparison, jinja_for


@dataclass(frozen=True, slots=True)
class Side:
    """One reply of a pair. It also stands for its text, as in `chosen | length` and `'JOIN' in chosen`."""

    text: str  # all that the model wrote
    length: int
    tokens: int
    score: float
    correct: bool
    answer: str
    status: Status | None
    verdict: Verdict | None
    finish_reason: str

    def __str__(self) -> str:
        return self.text

    def __len__(self) -> int:
        return self.length

    def __contains__(self, part: str) -> bool:
        return part in self.text


Filter = Callable[[Side, Side, float], bool]  # of the chosen side, the rejected one and their margin

_ANY_SIDE = Side("a b", 3, 2, 1.0, True, "b", "ok", "correct", "stop")
_ANY_PAIR = {"margin": 1.0, "similarity": 0.5, "chosen": _ANY_SIDE, "rejected": _ANY_SIDE}


def pair_filter(rules: PairSet) -> Filter | None:
    from rapidfuzz.distance import Levenshtein  # each start of Snakemake would import it

    if not (where := rules.where):
        return None
    expression = jinja_for(where).compile_expression(where, undefined_to_none=False)

    def passes(chosen: Side, rejected: Side, margin: float) -> bool:
        seen = {"margin": margin, "chosen": chosen, "rejected": rejected}
        if "similarity" in where:  # which is slow on long texts
            seen["similarity"] = Levenshtein.normalized_similarity(chosen.text, rejected.text)
        try:
            return bool(expression(seen))
        except ZeroDivisionError:  # by the length of an empty reply, which must not stop a run
            return False
        except Exception as error:
            raise ConfigError(f"Pair set '{rules.name}': `where` failed: {error}.") from error

    return passes


def check_filters(config: Config) -> None:
    for position, rules in enumerate(config.pairs):
        if rules.where:
            _check(f"pairs[{position}].where", rules.where)


def _check(key: str, where: str) -> None:
    jinja, source = jinja_for(where), f"{{{{ ({where}) }}}}"
    try:
        expression = jinja.compile_expression(where, undefined_to_none=False)
        parsed, used = jinja.parse(source), meta.find_undeclared_variables(jinja.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{key}: not a Jinja expression, such as `margin > 0.5`: {error.message}") from None
    for name in sorted(used - _ANY_PAIR.keys()):
        fix = "Write a length as `chosen.length`." if name in ("len", "length") else suggest(name, _ANY_PAIR)
        raise ConfigError(f"{key}: unknown variable '{name}'. {fix}")
    for access in parsed.find_all(nodes.Getattr):
        if isinstance(access.node, nodes.Name) and not hasattr(_ANY_PAIR.get(access.node.name), access.attr):
            fix = suggest(access.attr, [each.name for each in fields(Side)])
            raise ConfigError(f"{key}: '{access.node.name}' has no '{access.attr}'. {fix}")
    for comparison in parsed.find_all(nodes.Compare):
        check_comparison(key, comparison)
    # Each part on its own too, since `and` and `or` would pass over some.
    parts = (jinja.from_string(nodes.Template([nodes.Output([e])])) for e in parsed.find_all(nodes.Compare))
    trials: list[Callable[..., object]] = [expression, *(part.render for part in parts)]
    for trial in trials:
        try:
            with suppress(ArithmeticError, ValueError, jinja2.UndefinedError):  # real texts may be fine
                trial(_ANY_PAIR)
        except (TypeError, jinja2.TemplateError) as error:
            raise ConfigError(f"{key}: {error}. A side's numbers are named, as in `chosen.length`.") from None
