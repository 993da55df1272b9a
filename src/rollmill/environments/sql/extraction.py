"""Finds the query in a model's reply. It is cut out of the reply and never edited."""

import re
from collections.abc import Iterator

import msgspec

from rollmill.core.sql_tokens import tokens
from rollmill.environments.sql.prose import bare_sql, starts_query, starts_statement

_THINK = re.compile(r"<(/?)think(?:ing)?>", re.IGNORECASE)
_OPENING_TAG = re.compile(r"<(answer|sql)>", re.IGNORECASE)
_FINAL_LABEL = re.compile(r"final sql(?: query)?[*_ ]{0,3}:[*_]{0,2}", re.IGNORECASE)
_FENCE = re.compile(r"`{3,}|^[ \t]{0,8}~{3,}", re.MULTILINE)
_FENCE_TAG = re.compile(r"[ \t]*(sql(?:ite)?(?=SELECT|WITH)|[\w+#.-]*)[ \t]*(\r?\n)?", re.IGNORECASE)
_LITERAL = re.compile(r"(?<!\w)'(?:[^'\n]|'')*+'(?!\w)")
_COMMENT_AFTER_CTE = re.compile(r"\)\s*+--[^\n]*+\Z")
_NEARBY = 400  # characters on each side of a mark
_END_OF_TURN = re.compile(r"<\|(?:im_end|endoftext|eot_id|end)\|>\s*\Z")
_JSON_KEYS = ("final_sql", "sql", "sql_query", "query", "final_answer", "answer")


def extract_sql(reply: str) -> str | None:
    """The reply's answer, or None when it gives none. Drafts inside its reasoning are not answers."""
    return submitted_sql(reply) or _last_sql(_split_reasoning(reply)[0])


def submitted_sql(reply: str) -> str | None:
    """The query that the reply marks as final, with `<answer>`, `<sql>` or `Final SQL query:`."""
    visible, unfinished_reasoning = _split_reasoning(reply)
    return _tagged(visible) or _labelled(visible) or _tagged(unfinished_reasoning, closed_only=True)


def _split_reasoning(reply: str) -> tuple[str, str]:
    """What follows the last finished thought, and a thought that never ends."""
    reply = _END_OF_TURN.sub("", reply)
    start, opened = 0, None
    for tag in _THINK.finditer(reply):
        if _in_literal(reply, tag):
            continue
        if tag[1]:
            start, opened = tag.end(), None
        elif opened is None:
            opened = tag.start()
    return (reply[start:], "") if opened is None else (reply[start:opened], reply[opened:])


def _in_literal(text: str, mark: re.Match[str]) -> bool:
    """Whether a mark is being quoted, as in `LIKE '%<sql>%'`, rather than used."""
    at = mark.start()
    if text.find("'", at, at + _NEARBY) < 0:
        return False
    line = max(text.rfind("\n", max(at - _NEARBY, 0), at) + 1, at - _NEARBY)
    return any(found.start() < at < found.end() for found in _LITERAL.finditer(text, line, at + _NEARBY))


def _sections(opening: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each mark with the text up to the next, the last first."""
    end = len(text)
    for mark in reversed(list(opening.finditer(text))):
        if not _in_literal(text, mark):
            yield mark, text[mark.end() : end]
            end = mark.start()


def _tagged(text: str, *, closed_only: bool = False) -> str | None:
    for tag, section in _sections(_OPENING_TAG, text):
        closing = re.search(f"</{tag[1]}>", section, re.IGNORECASE)
        if closed_only and not closing:
            continue
        inside = section[: closing.start()] if closing else section
        if closing and starts_statement(inside) and not _FENCE.search(inside):
            return inside.strip()
        if sql := _labelled(inside) or _last_sql(inside):
            return sql
    return None


def _labelled(text: str) -> str | None:
    for label, section in _sections(_FINAL_LABEL, text):
        if _COMMENT_AFTER_CTE.search(text, max(label.start() - _NEARBY, 0), label.start()):
            continue  # the query began above it
        unfenced = section if starts_query(section) else ""
        if sql := bare_sql(unfenced) or next(iter(_fenced_sql(section)), None) or bare_sql(section):
            return sql
    return None


def _last_sql(text: str) -> str | None:
    if fenced := _fenced_sql(text):
        return fenced[-1]
    return _json_sql(text) or bare_sql(text)


def _fenced_sql(text: str) -> list[str]:
    """The blocks that hold queries, else those with other statements, else any that claim to be SQL."""
    blocks = [(tag, _json_sql(body) or body) for tag, body in _fences(text) if next(tokens(body), None)]
    return (
        [body for _, body in blocks if starts_query(body)]
        or [body for _, body in blocks if starts_statement(body)]
        or [body for tag, body in blocks if "sql" in tag.lower()]
    )


def _fences(text: str) -> Iterator[tuple[str, str]]:
    """Each block's tag and body. The last may lack its closing fence."""
    opened: tuple[str, int] | None = None
    for fence in _FENCE.finditer(text):
        if _in_literal(text, fence):
            continue
        header = _FENCE_TAG.match(text, fence.end())
        assert header
        tag = header[1]
        if opened:
            body = text[opened[1] : fence.start()]
            # A name in backticks may touch the closing fence.
            yield opened[0], (body + "`" if len(fence[0]) == 4 and body.count("`") % 2 else body).strip()
            if not ("sql" in tag.lower() and header[2]):  # else the fence before was only mentioned
                opened = None
                continue
        if tag.upper() in ("SELECT", "WITH", "--") or not (header[2] or "sql" in tag.lower()):
            opened = "", fence.end()
        else:
            opened = tag, header.end()
    if opened:
        yield opened[0], text[opened[1] :].strip()


def _json_sql(text: str) -> str | None:
    """The query in a JSON reply or a tool call."""
    text = text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>").strip()
    if not text.startswith("{"):
        return None
    try:
        objects = [msgspec.json.decode(text)]
    except (ValueError, RecursionError):
        return None
    for found in objects:
        fields = {key.lower(): value for key, value in found.items()}
        for key in _JSON_KEYS:
            if isinstance(value := fields.get(key), str) and starts_statement(value):
                return value.strip()
        objects.extend(value for value in found.values() if isinstance(value, dict))
    return None
