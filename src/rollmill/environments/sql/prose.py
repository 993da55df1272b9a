"""Tells SQL from the sentences around it, where no fence or tag does."""

import re

from rollmill.environments.sql.lexer import tokens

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
