"""Which columns look as if they held passwords, tokens or keys, by their names and their first rows."""

import re
import sqlite3
from collections.abc import Iterator, Sequence

from rollmill.environments.sql.connection import Cell
from rollmill.environments.sql.dialects.typed import Browsed, TypedConnection
from rollmill.environments.sql.schema.structure import Table, bare, quoted, skipping_unusable

SAMPLED_ROWS, SAMPLED_CHARACTERS = 200, 200

_WORD = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
# These match a name's words, in lower case and with spaces between them.
_CREDENTIAL = re.compile(
    r"pass ?(?:word|phrase|code|hash)|passw(?:d|ort)|contrase[nñ]a|mot de passe|credential|secret(?![aeio])"
    r"|token(?![is])"
    r"|(?:api|access|auth|priv|private|licen[sc]e|ssh|signing|encryption|session) ?(?:key|tokens)"
    r"|(?:auth|recovery|backup|reset|security|verification) ?code|connection ?string"
    r"|\b(?:pwd?|senha|pin|t?otp|jwt|cv[vc]|bearer)\b|ps?wd\b"
)
_ABOUT_ONE = re.compile(
    r"^(?:has|is|num|max|n) | (?:at|on|date|time|changed|expires|expiry|count|length|limit|type|status|name"
    r"|identity|required)$"
)
_MAYBE = re.compile(
    r"(?:\b(?:keys?|salt|auth|authorization|tokens|cookie|session(?: id)?)|^hash"
    r"|\b(?!(?:by|com|over|under|sur|tres)pass)\w*(?:pass|pw))$"  # also run together, as in `dbpass`
)
_HOLDER = re.compile(r"(?:\b(?:value|val)|^(?:data|content))$")
_KNOWN_FORM = re.compile(
    r"\b(?:[sr]k[-_](?:live|test|proj|ant)[-_]|sk-(?=\w{20})|gh[pousr]_|github_pat_|glpat-|xox[abpr]-)[\w-]{8}"
    r"|\b(?:AKIA[A-Z\d]{16}|hf_\w{30}|eyJ[\w-]{8,}\.eyJ)|^\$(?:2[aby]|argon2\w*)\$|PRIVATE KEY-----"
    r"|://[^\s/:@]*:[^\s/@]+@"
    r'|(?i:(?:password|secret|token|api_?key)": *"[^"])'
)


def credential_columns(connection: Browsed, tables: Sequence[Table]) -> set[tuple[str, str]]:
    """Each as its table's name and its own. A foreign key holds the same values as its parent."""
    found = {(table.name, column) for table in tables for column in _credentials_of(connection, table)}
    return found | {
        (table.name, own)
        for table in tables
        for key in table.foreign_keys
        for own, theirs in zip(key.columns, key.parent_columns, strict=True)
        if (key.parent, theirs) in found
    }


def _credentials_of(connection: Browsed, table: Table) -> Iterator[str]:
    if isinstance(connection, sqlite3.Connection):
        texts = {column.name: _first_texts(connection, table, column.name) for column in table.columns}
    else:
        texts = _first_typed_texts(connection, table)
    for name, own in texts.items():
        words = _words(name)
        # A `key` or a `pass` is often a number or a short code, which is no secret.
        is_long = _MAYBE.search(words) and any(len(text) >= 8 and " " not in text for text in own)
        # As in a table of settings, with a row for `smtp_password`.
        is_labelled = _HOLDER.search(words) and any(
            _is_credential(_words(label))
            for label in (
                bare(table.name).removesuffix("s"),
                *(text for each in texts.values() for text in each),
            )
            if " " not in label
        )
        if _is_credential(words) or is_long or is_labelled or any(map(_KNOWN_FORM.search, own)):
            yield name


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _is_credential(words: str) -> bool:
    return bool(_CREDENTIAL.search(words)) and not _ABOUT_ONE.search(words)


def _first_typed_texts(connection: TypedConnection, table: Table) -> dict[str, set[str]]:
    names = [each.name for each in table.columns if each.kind in ("text", "binary", "uuid", "other")]
    cells = ", ".join(f"substr(CAST({name} AS text), 1, {SAMPLED_CHARACTERS})" for name in names)
    query = f"SELECT {cells} FROM {table.name} LIMIT {SAMPLED_ROWS}"
    rows = connection.scan(query) if names and not table.is_view else []
    found = {name: {row[at] for row in rows} - {None} for at, name in enumerate(names)}
    return {each.name: found.get(each.name, set()) for each in table.columns}


def _first_texts(connection: sqlite3.Connection, table: Table, column: str) -> set[str]:
    """A view may cost anything to run, so only its names count."""
    cell = f"{quoted(table.name)}.{quoted(column)}"
    query = (
        f"SELECT substr({cell}, 1, {SAMPLED_CHARACTERS}), typeof({cell}) "
        f"FROM {quoted(table.name)} NOT INDEXED LIMIT {SAMPLED_ROWS}"
    )
    rows: list[tuple[Cell, str]] = []
    if not table.is_view:
        with skipping_unusable():
            rows = connection.execute(query).fetchall()
    return {
        each.hex() if isinstance(each, bytes) else str(each)
        for each, kind in rows
        if kind in ("text", "blob")
    }
