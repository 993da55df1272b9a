"""Finds the query in a model's reply. It is cut out of the reply and never edited."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from rollmill.environments.sql.lexer import tokens
from rollmill.prompts.literals import is_quoted
from rollmill.prompts.replies import Reply, parse_reply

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


# Tells SQL from the sentences around it, where no fence or tag does.

_COMMENTS = r"(?:\s|--[^\n]*+|/\*.*?\*/)*+"
_QUERY = r"""(?:\(\s*+){0,8}(?:SELECT\b|VALUES\s*+\(
    |WITH\s++(?:RECURSIVE\b|--|/\*
        |(?:\w++|["`\[][^\n]{1,99}?["`\]])\s*+(?:\([^()]*+\)\s*+)?AS\b[\sA-Z]{0,20}\())"""
_OTHER = r"""(?:(?:INSERT|REPLACE)\s++(?:OR\s++\w++\s++)?INTO|DELETE\s++FROM|UPDATE\s++\S++\s++SET
    |(?:CREATE|DROP|ALTER)\s++(?:TEMP\w*+\s++|UNIQUE\s++|VIRTUAL\s++)?(?:TABLE|VIEW|INDEX|TRIGGER)
    |ATTACH(?=\s++(?:DATABASE|['"]))|VACUUM(?=\s*+(?:INTO|;|\Z))|PRAGMA|EXPLAIN\s++(?:QUERY|SELECT))\b"""
_FLAGS = re.IGNORECASE | re.VERBOSE | re.DOTALL
_STARTS_QUERY = re.compile(_COMMENTS + _QUERY, _FLAGS)
_STARTS_STATEMENT = re.compile(f"{_COMMENTS}(?:{_QUERY}|{_OTHER})", _FLAGS)
# A statement may begin a line, follow a colon or a backtick, or begin anywhere in capitals.
_CANDIDATE = re.compile(
    rf"(?:(?P<line>^)|(?P<code>`)|:)[ \t]*+(?=(?:{_QUERY}|{_OTHER}))"
    rf"|(?<=[ *])(?=(?-i:SELECT|WITH)\s)(?={_QUERY})",
    _FLAGS | re.MULTILINE,
)
_LABEL = re.compile(r"#|\*\*|</?\w+>|\d+\. |- [A-Z`*]|[A-Za-z][\w ]{0,40}:(?:\s|$)")
_SENTENCE_END = re.compile(r"[.!?:](?:\s|$)")

_NEED_MORE = """
    ALL AND AS BETWEEN BY CASE COLLATE CROSS DISTINCT ELSE ESCAPE EXCEPT EXISTS FILTER FROM FULL GLOB GROUP
    HAVING IN INNER INTERSECT INTO IS JOIN LEFT LIKE LIMIT NATURAL NOT NULLS OFFSET ON OR ORDER OUTER OVER
    PARTITION RECURSIVE RIGHT SELECT SET TABLE THEN UNION USING WHEN WHERE WINDOW WITH , ( = < > + - / |
"""
_OPEN_ENDED = frozenset(_NEED_MORE.split())
_KEYWORDS = _OPEN_ENDED | {"ASC", "DESC", "END", "NULL", ")"}
_LINE_PEEK = 400


def starts_query(text: str) -> bool:
    return bool(_STARTS_QUERY.match(text))


def starts_statement(text: str) -> bool:
    return bool(_STARTS_STATEMENT.match(text))


def bare_sql(text: str) -> str | None:
    """The statement that opens the text, else the last on lines of its own, else the last in a sentence."""
    opening = _STARTS_STATEMENT.match(text)
    first = next(tokens(text), None)
    if opening and first and not _is_instruction(text, first.start()):
        return text[: _statement_end(text, first.start())].strip()
    on_own_lines = in_sentence = None
    position = 0
    while candidate := _CANDIDATE.search(text, position):
        start = candidate.end()
        if _is_instruction(text, start):
            position = start + 1
            continue
        closing = text.find("`", start) if candidate["code"] else -1
        end = closing if closing > 0 else _statement_end(text, start)
        sql = text[start:end].strip()
        if candidate["line"] is not None or candidate[0].startswith(":"):
            on_own_lines = sql
        elif re.search(r"\sFROM\s+\S", sql, re.IGNORECASE):
            in_sentence = sql
        following = next(tokens(text, end), None) if closing < 0 else candidate  # past any comments
        position = max(end + 1, text.rfind("\n", end, following.start())) if following else len(text)
    return on_own_lines or in_sentence


def _statement_end(text: str, start: int) -> int:
    end, previous, depth, awaits_body = start, "", 0, False
    for token in tokens(text, start):
        word = token[0].upper()
        if text.startswith(("```", "</"), token.start()):
            break
        if previous == ";":
            if not starts_statement(text[token.start() : token.start() + _LINE_PEEK]):
                break
            if "\n" in text[end : token.start()]:
                break  # on the same line it is part of the answer, and SQLite will say so
        elif word == "." and _SENTENCE_END.match(text, token.start()) and not previous.isdigit():
            break
        elif previous and previous not in _OPEN_ENDED and depth <= 0:
            gap = text[end : token.start()]
            if "\n" in gap and _leaves_statement(text, token, gap, awaits_body):
                break
        if depth == 0 and word in ("WITH", "SELECT"):
            awaits_body = word == "WITH"
        depth += (word == "(") - (word == ")")
        end, previous = token.end(), word
    return end


def _leaves_statement(text: str, first: re.Match[str], gap: str, awaits_body: bool) -> bool:
    """Whether the line that starts at `first` is no part of the statement above, which could end here."""
    word, line = first[0], _line_at(text, first.start())
    if word.upper() == "SELECT":
        return not awaits_body
    if word.upper() in _KEYWORDS and not _LABEL.match(line):
        return word.istitle() and _reads_as_sentence(line)
    return bool(_LABEL.match(line)) or gap.count("\n") > 1 or _reads_as_sentence(line)


def _is_instruction(text: str, start: int) -> bool:
    """Such as "Select the oldest singer."."""
    line = _line_at(text, start).partition(";")[0]
    if re.match(r"\w+ (?:the|an|only|those|clause|statement) (?!from\b)\w", line, re.IGNORECASE):
        return True
    return not line[:4].isupper() and _reads_as_sentence(line)


def _reads_as_sentence(line: str) -> bool:
    """SQL never has three plain words in a row, nor a full stop."""
    run = 0
    for token in tokens(line):
        run = run + 1 if token[0].isalpha() and token[0].upper() not in _KEYWORDS else 0
        if run == 3 or (line[0].isupper() and _SENTENCE_END.match(line, token.start())):
            return True
    return False


def _line_at(text: str, start: int) -> str:
    return text[start : start + _LINE_PEEK].partition("\n")[0]
