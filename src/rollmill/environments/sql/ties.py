"""Finds out whether the data fixes which rows a LIMIT keeps."""

from dataclasses import dataclass

from rollmill.environments.sql.lexer import tokens


@dataclass
class _Scope:
    """The statement, or one pair of parentheses in it."""

    columns: int = 1
    in_select_list: bool = False
    ordered: bool = False


def tie_probes(sql: str, columns: int) -> list[str]:
    """For each LIMIT, the query with ties broken one way and the other. Without a tie, all agree with it."""
    if "limit" not in sql.lower():
        return []
    probes, scopes = [], [_Scope()]
    for token in tokens(sql):
        word, scope = token[0].upper(), scopes[-1]
        if word == "(":
            scopes.append(_Scope())
        elif word == ")" and len(scopes) > 1:
            scopes.pop()
        elif word == "SELECT":
            scopes[-1] = _Scope(in_select_list=True)
        elif word == "," and scope.in_select_list:
            scope.columns += 1
        elif word in ("FROM", "WHERE", "GROUP", "ORDER"):
            scope.in_select_list, scope.ordered = False, word == "ORDER"
        elif word == "LIMIT":
            width = columns if len(scopes) == 1 else scope.columns
            for direction in ("ASC", "DESC"):
                keys = ", ".join(f"{position + 1} {direction}" for position in range(width))
                clause = f"{',' if scope.ordered else ' ORDER BY'} {keys} "
                probes.append(sql[: token.start()] + clause + sql[token.start() :])
    return probes
