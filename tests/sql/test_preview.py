import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from support.shop import numbers


def test_the_table_says_what_it_leaves_out(grade):
    long, wide, odd, empty = grade(
        "SELECT 1",
        numbers(1200),
        "SELECT *, *, * FROM item",
        "SELECT NULL AS a, x'00ff' AS b, 'x' || char(10) || hex(zeroblob(99)) AS c",
        "SELECT id FROM item WHERE 0",
    )
    assert long.feedback == "OK. Result rows (preview): i\n1\n2\n3\n4\n5\n(first 5 of 1,200 rows)"
    assert wide.preview.endswith("(4 rows, first 10 of 15 columns)")
    assert odd.preview == f"a | b | c\nNULL | x'00ff' | x\\n{'0' * 54}...\n(1 row)"
    assert empty.preview == "id\n(0 rows)"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM item",
        "SELECT id, id, NULL, x'41' FROM item",
        "SELECT *, *, * FROM item",
        "SELECT name FROM item WHERE 0",
        numbers(9, "nullif(i, 6), i / 7.0"),
        numbers(3000, "i, printf('%0100d', i)"),
        numbers(110_000),
        numbers(3, "hex(zeroblob(100000)) AS long"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*infer_string")
def test_the_pandas_style_is_what_pandas_prints(grade, shop, sql):
    options = ("display.max_rows", 5, "display.max_columns", 10, "future.infer_string", False)
    with closing(sqlite3.connect(shop)) as connection, pd.option_context(*options):
        printed = str(pd.read_sql_query(sql, connection))
    assert (
        grade("SELECT 1", sql, preview="pandas")[0].feedback == f"OK. Result rows (preview): {printed[:300]}"
    )
