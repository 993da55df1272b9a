import json

import pyarrow.parquet as pq
import pytest

from rollmill.core.errors import InputError
from rollmill.core.records import Grade, Section
from rollmill.store.atomic import write_jsonl
from rollmill.store.tables import read_rows, write_rows

GRADE = Grade(task_id="t", stage="s", group_id="g", sample_id="g-0", sections=[Section("join", "é\0", None)])


def test_rows_come_back_as_written(tmp_path):
    write_rows(tmp_path / "t.parquet", Grade, [GRADE] * 3000)
    assert list(read_rows(tmp_path / "t.parquet", Grade)) == [GRADE] * 3000


def test_an_empty_table_keeps_its_types(tmp_path):
    write_rows(tmp_path / "t.parquet", Grade, [])
    assert pq.read_schema(tmp_path / "t.parquet").field("reward").type == "double"


def test_a_column_that_an_older_table_lacks_gets_its_default(tmp_path):
    path = tmp_path / "t.parquet"
    write_rows(path, Grade, [GRADE])
    pq.write_table(pq.read_table(path).drop_columns("verdict"), path)
    assert list(read_rows(path, Grade)) == [GRADE]


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "t.parquet"
    write_rows(path, Grade, [GRADE])
    pq.write_table(pq.read_table(path).replace_schema_metadata({"rollmill.format": "99"}), path)
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        list(read_rows(path, Grade))


def test_a_failed_write_leaves_the_old_table_and_nothing_else(tmp_path):
    def failing():
        yield GRADE
        raise KeyError

    write_rows(tmp_path / "t.parquet", Grade, [GRADE, GRADE])
    with pytest.raises(KeyError):
        write_rows(tmp_path / "t.parquet", Grade, failing())
    assert [len(list(read_rows(path, Grade))) for path in tmp_path.iterdir()] == [2]


def test_a_json_row_is_one_line_to_any_reader(tmp_path):
    rows = [{"text": "a\u2028b\x85c\u2029é\n"}]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    assert [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text("utf-8").splitlines()] == rows
