"""Reads a critique's sections and verdict."""

import re
from collections.abc import Sequence

from rollmill.core.records import Section, Verdict

_JUDGEMENT = r"(incorrect|not correct|wrong|correct)\b"
_CONCLUSION = re.compile(rf"\b(?:conclude|conclusion|verdict)\W{{1,8}}{_JUDGEMENT}", re.IGNORECASE)
_STATEMENT = re.compile(
    rf"(?<!if the )(?<!whether the )\b(?:sql query|sql|(?<!sql )query) is {_JUDGEMENT}", re.IGNORECASE
)


# Small models repeat the instruction, which names both verdicts and so gives none.
_EITHER = re.compile(
    rf"{_CONCLUSION.pattern}\W{{1,6}}or\W{{1,6}}(?:conclude\W{{1,8}})?{_JUDGEMENT}", re.IGNORECASE
)


def read_critique(content: str, tags: Sequence[str]) -> tuple[Verdict | None, list[Section]]:
    """One incorrect section makes the whole incorrect. The verdict is None when the reply gives none."""
    names = "|".join(map(re.escape, tags)) or "(?!)"
    # A cut-off or careless reply leaves a section open, so the next opening tag ends one too.
    section = re.compile(rf"<({names})>(.*?)(?=</?(?:{names})>|\Z)", re.IGNORECASE | re.DOTALL)
    spelled = {tag.lower(): tag for tag in tags}
    sections = [
        Section(spelled.get(name.lower(), name), text.strip(), _last_verdict(text))
        for name, text in section.findall(content)
    ]
    verdicts = [each.verdict for each in sections] + [_last_verdict(section.sub("", content))]
    return overall(verdicts), sections


def overall(verdicts: list[Verdict | None]) -> Verdict | None:
    if "incorrect" in verdicts:
        return "incorrect"
    return "correct" if "correct" in verdicts else None


def _last_verdict(text: str) -> Verdict | None:
    text = _EITHER.sub("", text)
    found = _CONCLUSION.findall(text) or _STATEMENT.findall(text)
    if not found:
        return None
    return "correct" if found[-1].lower() == "correct" else "incorrect"
