"""Spider's four levels, which its grader derives from the parse tree in a question's `sql` field."""

from typing import Any

_LIKE = 9  # its index among the tree's operators


def spider_hardness(tree: object) -> str | None:
    """None for anything but such a tree."""
    if not isinstance(tree, dict):
        return None
    try:
        clauses, nested, plurals = _counts(tree)
    except (LookupError, TypeError):
        return None
    if nested:
        return "hard" if nested == 1 and clauses <= 1 and not plurals else "extra"
    if clauses <= 1 and not plurals:
        return "easy"
    if (clauses <= 1 and plurals <= 2) or (clauses <= 2 and plurals <= 1):
        return "medium"
    return "hard" if (clauses <= 2 and plurals > 2) or (clauses == 3 and plurals <= 2) else "extra"


def _counts(tree: dict[str, Any]) -> tuple[int, int, int]:
    """Clauses and joins; nested queries; and the parts of which there are several."""
    where, having, selected, grouped = tree["where"], tree["having"], tree["select"][1], tree["groupBy"]
    chains = (tree["from"]["conds"], where, having)  # conditions alternate with "and" or "or"
    conditions = [condition for chain in chains for condition in chain[::2]]

    clauses = sum(map(bool, (where, grouped, tree["orderBy"], tree["limit"] is not None)))
    clauses += len(tree["from"]["table_units"][1:]) + sum(chain.count("or") for chain in chains)
    clauses += sum(condition[1] == _LIKE for condition in conditions)

    nested = sum(isinstance(operand, dict) for condition in conditions for operand in condition[3:5])
    nested += sum(tree[operator] is not None for operator in ("intersect", "except", "union"))

    # The grader counts whatever has a non-zero first field as an aggregate, which includes NOT.
    ordered = [column for key in (tree["orderBy"] or [None, []])[1] for column in key[1:3] if column]
    aggregates = sum(unit[0] != 0 for unit in (*selected, *where[::2], *grouped, *ordered, *having))
    return clauses, nested, sum(count > 1 for count in (aggregates, len(selected), len(where), len(grouped)))
