"""Figures as people read them."""

from rollmill.core.plan import Round

OUTCOMES = {
    "correct": "correct",
    "wrong": "wrong result",
    "error": "error",
    "timeout": "timeout",
    "too_large": "too large",
    "refused": "refused",
    "no_sql": "no answer",
    "gold_error": "gold failed",
    "content_filter": "content filter",
}
# For each `kind` of cases.sql, its title and what it counts.
CASES = {
    "tasks": ("All that ran", "task"),
    "improved": ("Improved from {subject} to {name}", "task"),
    "worsened": ("Worsened from {subject} to {name}", "task"),
    "family": ("Family {name}", "task"),
    "difficulty": ("Difficulty {name}", "task"),
    "database": ("Database {name}", "task"),
    "excluded": ("Excluded as {name}", "task"),
    "flagged": ("Flagged {name}", "task"),
    "withheld": ("Kept out of training by a flag", "task"),
    "skipped": ("Skipped by {subject}", "draft"),
    "right_drafts": ("Right drafts that {subject} saw", "case"),
    "wrong_drafts": ("Wrong drafts that {subject} saw", "case"),
    "repaired": ("Repaired by {subject}", "case"),
    "broken": ("Broken by {subject}", "case"),
    "false_alarms": ("False alarms of {subject}", "case"),
    "misses": ("Wrong drafts that {subject} called correct", "case"),
    "no_verdict": ("No verdict from {subject}", "case"),
    "contested": ("Where {subject} had a choice", "task"),
    "rescued": ("Where {subject} was right and the vote wrong", "task"),
    "spoiled": ("Where {subject} was wrong and the vote right", "task"),
    "fallbacks": ("Choices of {subject} that could not be read", "choice"),
    "outcome": ("{subject}: {name}", "sample"),
    "cut_off": ("{subject}: cut off by {name}", "sample"),
    "mistake": ("{subject}: {name}", "call"),
    "doubted": ("{subject}: flagged {name}", "sample"),
    "wrong_by": ("{subject}: {name}", "sample"),
    "probed": ("{subject}: right, but {name}", "sample"),
    "disputed": ("Most samples agree on another result", "task"),
    "pairs": ("Pairs of {subject}", "pair"),
    "single_leaf": ("Pairs of {subject} that hang on one leaf", "pair"),
    "inverted": ("Inverted pairs of {subject}", "pair"),
    "chosen_longer": ("Pairs of {subject} whose chosen reply is longer", "pair"),
    "same_length": ("Pairs of {subject} whose replies are equally long", "pair"),
    "chosen_shorter": ("Pairs of {subject} whose chosen reply is shorter", "pair"),
}
FINDINGS = {"better": "better", "worse": "worse", "no_gain": "no gain", "cannot_tell": "cannot tell"}
EXCERPT_CHARACTERS = 200
ABSENT = "\N{EN DASH}"


def percent(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.1%}"


def figure(number: float | None) -> str:
    return ABSENT if number is None else f"{number:,.3f}"


def share(part: int | None, whole: int) -> str:
    return percent(part / whole if whole and part is not None else None)


def points(difference: float) -> str:
    text = f"{100 * difference:+.1f}"
    return "0.0" if float(text) == 0 else text.replace("-", "\N{MINUS SIGN}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def money(amount: float) -> str:
    """In whatever currency the prices are in."""
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else f"{amount:.6f}".rstrip("0").ljust(4, "0")


def round_label(name: str) -> str:
    if (round_ := Round.named(name)).index < 0:
        return "untrained"
    parts = ", ".join(filter(None, [round_.arm, "" if round_.seed is None else f"seed {round_.seed}"]))
    return f"round {round_.index} ({parts})" if parts else f"round {round_.index}"


def spaced(name: str) -> str:
    return name.replace("_", " ")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def excerpt(text: str) -> str:
    words = " ".join(text.split(maxsplit=EXCERPT_CHARACTERS))
    return words if len(words) <= EXCERPT_CHARACTERS else words[: EXCERPT_CHARACTERS - 1] + "…"


def decoding(greedy: bool) -> str:
    return "greedy" if greedy else "sampled"


def tree_label(name: str) -> str:
    round_, _, split = name.partition("/")
    return f"{round_label(round_)}, {split.replace('.', ', ')}"


def compact(count: int) -> str:
    for size, unit in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)
