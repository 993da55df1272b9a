import json
import random
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from rollmill.core.errors import InputError
from rollmill.core.records import CritiqueSection, Grade
from rollmill.report.catalog import scan
from rollmill.rollout.tree import ByTask
from rollmill.store.atomic import write_jsonl
from rollmill.store.tables import read_rows, write_rows

GRADE = Grade(
    task_id="t", stage="s", group_id="g", sample_id="g-0", sections=[CritiqueSection("join", "é\0", None)]
)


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


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


def test_a_flipped_bit_anywhere_names_the_file_or_changes_nothing(tmp_path):
    path, rows = tmp_path / "t.parquet", [replace(GRADE, reward=n / 7) for n in range(20)]
    write_rows(path, Grade, rows)
    whole, harmless = path.read_bytes(), 0
    for bit in random.Random(0).sample(range(len(whole) * 8), 1000):
        path.write_bytes(flipped(whole, bit))
        try:
            assert list(read_rows(path, Grade)) == rows
            harmless += 1
        except InputError as error:
            assert str(path) in str(error)
            with pytest.raises(InputError, match=r"t\.parquet cannot be read"):
                scan([path])
    assert harmless < 10  # only those in the checksum's own label


def test_a_table_without_a_checksum_opens_and_damage_that_shows_names_it(tmp_path):
    path = tmp_path / "t.parquet"
    write_rows(path, Grade, [GRADE])
    pq.write_table(pq.read_table(path), path, compression="zstd")
    assert list(read_rows(path, Grade)) == [GRADE]
    whole, named = path.read_bytes(), 0
    for bit in random.Random(0).sample(range(len(whole) * 8), 200):
        path.write_bytes(flipped(whole, bit))
        try:
            list(read_rows(path, Grade))
        except InputError as error:
            assert str(path) in str(error)
            named += 1
    assert named


@pytest.mark.parametrize("stored", ["ba", "aba", "axb"])
def test_rows_out_of_the_tasks_order_are_refused_before_the_first(tmp_path, stored):
    path = tmp_path / "t.parquet"
    write_rows(path, Grade, [replace(GRADE, task_id=task_id) for task_id in "aac"])
    assert len(list(read_rows(path, Grade, task_order="abc"))) == 3
    write_rows(path, Grade, [replace(GRADE, task_id=task_id) for task_id in stored])
    with pytest.raises(InputError, match=r"t\.parquet cannot be read.*out of order"):
        next(read_rows(path, Grade, task_order="abc"))


def test_rows_whose_task_has_had_its_turn_are_not_dropped():
    rows = ByTask(replace(GRADE, task_id=task_id) for task_id in "bac")
    with pytest.raises(InputError, match="task 'a' come after those of 'b'"):
        [rows.take(task_id) for task_id in "abc"]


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
