"""Finds the query in a model's reply. It is cut out of the reply and never edited."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.prose import bare_sql, starts_query, starts_statement
from rollmill.prompts.replies import Reply, is_quoted, parse_reply

_OPENING_TAG = re.compile(
    r"<(answer|final_answer|solution|sql|sql_code)>|\[SQL\](?=\s*+(?:SELECT|WITH|```))", re.IGNORECASE
)
_FINAL_LABEL = re.compile(r"final sql(?: query)?[*_ ]{0,3}:[*_]{0,2}", re.IGNORECASE)
_FENCE = re.compile(r"`{3,}|^[ \t]{0,8}~{3,}", re.MULTILINE)
_FENCE_TAG = re.compile(r"[ \t]*(sql(?:ite)?(?=SELECT|WITH)|[\w+#.-]*)[ \t]*(\r?\n)?", re.IGNORECASE)
_LITERAL = re.compile(r"(?<!\w)'(?:[^'\n]|'')*+'(?!\w)")
_COMMENT_AFTER_CTE = re.compile(r"\)\s*+--[^\n]*+\Z")
_NEARBY = 400  # characters before a label
_JSON_KEYS = ("final_sql", "sql", "sql_query", "query", "final_answer", "answer")
_JSON_START = re.compile(r'\{\s*"')
_MOST_BROKEN_OBJECTS = 8  # each costs a pass over the reply
_DRIVERS_LABEL = "Final SQL query:"


def extract_sql(reply: str) -> str | None:
    """The reply's answer, or None when it gives none. Drafts inside its reasoning are not answers."""
    return final_sql(parse_reply(reply).content)


def final_sql(content: str) -> str | None:
    """The query that a reply, without its reasoning, settles on."""
    return submitted_sql(content) or _last_sql(content)


def submitted_sql(content: str) -> str | None:
    """The query that is marked as final, with a tag such as `<answer>` or with `Final SQL query:`."""
    return _tagged(content) or _labelled(content)


def first_sql(content: str, *, is_plan: bool) -> str | None:
    """The choice of MATS-style drivers: the first fenced query, in a plan the first after its label."""
    after_label = content.partition(_DRIVERS_LABEL)[2] if is_plan else ""
    return next(iter(_fenced_sql(after_label) or _fenced_sql(content)), None) or final_sql(content)


def _sections(opening: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each mark with the text up to the next, the last first."""
    end = len(text)
    for mark in reversed(list(opening.finditer(text))):
        if not is_quoted(text, mark.start(), _LITERAL):
            yield mark, text[mark.end() : end]
            end = mark.start()


def _tagged(text: str) -> str | None:
    for tag, section in _sections(_OPENING_TAG, text):
        closing = re.search(f"</{tag[1]}>" if tag[1] else r"\[/SQL\]", section, re.IGNORECASE)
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
    return _called_sql(text) or _json_sql(text) or bare_sql(text.rstrip().removesuffix("[/SQL]"))


def _fenced_sql(text: str) -> list[str]:
    """The blocks that hold queries, else those with other statements, else any that claim to be SQL."""
    blocks = [
        (tag, (body.startswith("{") and _json_sql(body)) or body)
        for tag, body in _fences(text)
        if next(tokens(body), None)
    ]
    return (
        [body for _, body in blocks if starts_query(body)]
        or [body for _, body in blocks if starts_statement(body)]
        or [body for tag, body in blocks if "sql" in tag.lower()]
    )


def _fences(text: str) -> Iterator[tuple[str, str]]:
    """Each block's tag and body. The last may lack its closing fence."""
    opened: tuple[str, int] | None = None
    for fence in _FENCE.finditer(text):
        if is_quoted(text, fence.start(), _LITERAL):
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


def _called_sql(text: str) -> str | None:
    calls = [] if starts_statement(text) else Reply(text).tool_calls
    return next(filter(None, (_sql_field(call.arguments) for call in reversed(calls))), None)


def _json_sql(text: str) -> str | None:
    """The query in the last JSON object that has one. An object inside a query is that query's data."""
    found, position, broken = None, len(text) * starts_statement(text), 0
    while broken < _MOST_BROKEN_OBJECTS and (start := _JSON_START.search(text, position)):
        try:
            value, position = json.JSONDecoder(strict=False).raw_decode(text, start.start())
        except (ValueError, RecursionError):
            position, broken = start.end(), broken + 1
            continue
        if not is_quoted(text, start.start(), _LITERAL):
            found = _sql_field(value) or found
    return found


def _sql_field(value: object) -> str | None:
    waiting = [value]
    for found in waiting:
        if isinstance(found, str) and _JSON_START.match(found):  # a tool call's arguments, as text
            with suppress(ValueError, RecursionError):
                waiting.append(json.loads(found, strict=False))
        elif isinstance(found, list):
            waiting.extend(found)
        elif isinstance(found, dict):
            fields = {key.lower(): field for key, field in found.items()}
            for key in _JSON_KEYS:
                if isinstance(sql := fields.get(key), str) and starts_statement(sql):
                    return sql.strip().encode(errors="replace").decode()  # JSON can spell half a character
            waiting.extend(found.values())
    return None
