import csv
import gzip
import io
import json
import os
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.config.data import DataSource
from rollmill.core.errors import InputError
from rollmill.tasks.files import read_records
from rollmill.tasks.rows import task_records

ROWS = [
    {"question": 'Who wrote "Thérèse", and when?', "sql": "SELECT a, b\nFROM t;"},
    {"question": "What costs 5 €; or less?", "sql": "SELECT 'x' || \"y\""},
]
RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def as_table(rows, delimiter=","):
    writer = csv.DictWriter(
        text := io.StringIO(), ["question", "sql"], delimiter=delimiter, lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


FORMATS = {
    "json": lambda rows: json.dumps(rows, indent=1, ensure_ascii=False),
    "jsonl": as_lines,
    "csv": as_table,
    "tsv": lambda rows: as_table(rows, "\t"),
    "semicolons": lambda rows: as_table(rows, ";"),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "tasks.txt"

    def read(content, expect=("question",)):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_records(path, expect=expect)

    return read


def fields(records):
    return [record.fields for record in records]


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_encodings_line_ends_and_blank_lines_change_nothing(read, write):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for line_end in ("\n", "\r\n", "\r"):
            text = f"\n{write(ROWS)}\n\n".replace("\n", line_end)
            assert fields(read(text.encode(encoding))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Our questions, 2024\nQuestion\n\n" + as_table(ROWS),
        "[Draft] questions,\n,\n" + as_table(ROWS) + ",\n",
        "sep=;\n" + as_table(ROWS, ";"),
        as_table(ROWS[:1]) + "\ufeff" + as_table(ROWS[1:]),
        as_lines(ROWS[:1]) + "\ufeff" + as_lines(ROWS[1:]) + "\x1a",
        "# exported today\n" + as_lines(ROWS, indent=2),
        f"```csv\n{as_table(ROWS)}```\n",
        json.dumps({"version": 1, "data": ROWS}),
    ],
)
def test_what_surrounds_the_rows_is_passed_over(read, text):
    assert fields(read(text)) == ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (',question,sql,\n0,"a, b",c,\n', {"question": "a, b", "sql": "c"}),
        ('question , sql\n"a, b" , "c" \n', {"question": "a, b", "sql": "c"}),
        (
            'question\tsql\n"Emma" is by whom?\tSELECT "a"\n',
            {"question": '"Emma" is by whom?', "sql": 'SELECT "a"'},
        ),
    ],
)
def test_index_columns_padding_and_unquoted_tsv(read, text, expected):
    assert fields(read(text)) == [expected]


@pytest.mark.parametrize(("name", "lines"), [("json", [2, 6]), ("jsonl", [1, 2]), ("csv", [2, 4])])
def test_records_know_the_line_on_which_they_start(read, name, lines):
    assert [record.line for record in read(FORMATS[name](ROWS))] == lines


def test_parquet_counts_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "tasks")
    assert fields(read_records(path, expect=["question"])) == ROWS
    assert read_records(path, expect=["question"])[1].where == f"{path}, row 2"


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_a_file_may_be_compressed(read, write):
    assert fields(read(gzip.compress(write(ROWS).encode("utf-16")))) == ROWS


def test_the_limit_on_text_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr("rollmill.tasks.files.MAX_TEXT_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(gzip.compress(as_lines(ROWS * 20).encode()))


def workbook(hidden=(), **sheets):
    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t xml:space="preserve">{escape(value)}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    listed, links, content = "", "", io.BytesIO()
    with zipfile.ZipFile(content, "w") as book:
        for at, (name, rows) in enumerate(sheets.items()):
            state = "hidden" if name in hidden else "visible"
            listed += f'<sheet name="{name}" sheetId="{at + 1}" state="{state}" r:id="r{at}"/>'
            links += f'<Relationship Id="r{at}" Type="{RELATIONS}/worksheet" Target="worksheets/{at}.xml"/>'
            cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{at}.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
        top = f'<Relationship Id="r" Type="{RELATIONS}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{top}</Relationships>")
        book.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{RELATIONS}"><sheets>{listed}</sheets></workbook>'
        )
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
    return content.getvalue()


def test_a_workbook_gives_the_typed_rows_of_its_one_sheet_of_tasks(read):
    header = ["Question", "answer"]
    rows = [["Our sums"], [], header, ["a, b\nc", 0], ["", "", "a note"], ["d ", 2.5, "a note"], ["e", "007"]]
    records = read(workbook(notes=[["Read me"]], sums=rows, old=[header, ["f", 1]], hidden=["old"]))
    assert [(record.line, *map(repr, record.fields.values())) for record in records] == [
        (4, "'a, b\\nc'", "0"),
        (6, "'d'", "2.5"),
        (7, "'e'", "'007'"),
    ]
    with pytest.raises(InputError, match="the sheets 'train' and 'test' each hold such rows"):
        read(workbook(train=rows, test=rows))
    with pytest.raises(InputError, match="no sheet has a header naming one of the columns question"):
        read(workbook(sums=rows[3:]))


@pytest.mark.parametrize("name", ["0", "14", "A"])
def test_a_row_of_data_is_not_taken_for_the_header(read, name):
    with pytest.raises(InputError, match="If it has no header, add one"):
        read("What is 3 - 3?,0,1,A\nWhat is 2 + 7?,9,14,A\n", expect=[name])


@pytest.mark.parametrize(("header", "name"), [(",0,1", "1"), ("#,Q,A", "A"), ("No.,2024,Text", "Text")])
def test_a_header_may_hold_numbers_and_letters(read, header, name):
    assert read(f"{header}\n7,Why?,Because\n", expect=[name])[0].get(name) == "Because"


def test_names_are_found_in_any_spelling_and_kept_as_written(read):
    (record,) = read("Question,DB ID\nWhy?,pets\n")
    assert (record.get("db_id"), list(record.fields)) == ("pets", ["Question", "DB ID"])


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(read):
    assert len(read("question,sql\nWhy?," + "x" * 200_000)[0].get("sql")) == 200_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: not valid JSON: Expecting ',' delimiter at line 3"),
        ("{'question': 1}\n", "line 1: not valid JSON: Expecting property name"),
        ('[\n{"a": 1},\n{"a": 2}', "line 3: the array is never closed"),
        ('[{"a": 1},\n"text"]', "line 2: expected an object"),
        pytest.param('{"a": ' + "[" * 100_000, "line 1: nested deeper", id="deep"),
        pytest.param('{"a": ' + "1" * 5000 + "}", "line 1: a number is longer", id="long number"),
        ("question,sql\na,b\nWhy?,SELECT a, b\n", "line 3: 3 cells under a header of 2"),
        ('question,sql\n"Why?,x\nHow?,y\n', "line 2: a quoted cell does not end"),
        ("question,sql,SQL\n", "line 1: two columns are named 'sql'"),
        ("Why?,SELECT 1\n", "line 1: .* no CSV or TSV header naming one of the columns question"),
        pytest.param(gzip.compress(b"{}" * 99)[:-9], "not a readable gzip file", id="gzip"),
        (b"PK\x03\x04 cut short", "not a readable workbook"),
        (b"PAR1 cut short", "not a readable parquet file"),
    ],
)
def test_a_broken_file_names_itself_the_line_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"tasks.txt.*{message}"):
        read(content)


def test_a_pipe_is_read_whole_but_refused_as_a_task_file_which_is_read_often():
    reading, writing = os.pipe()
    os.write(writing, as_lines(ROWS).encode())
    os.close(writing)
    with os.fdopen(reading):
        with pytest.raises(InputError, match="is a pipe"):
            task_records(DataSource(split="train", path=f"/dev/fd/{reading}"))
        assert fields(read_records(Path(f"/dev/fd/{reading}"), expect=["question"])) == ROWS


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("name", ["Ann", "Łódź"])
def test_a_stray_byte_among_utf8_is_refused_with_its_line(read, name, line_end, mark):
    with pytest.raises(InputError, match="line 3: the byte 0x92 after 'What'"):
        read(mark + line_end.join([b"question", name.encode(), b"What\x92s new?"]))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Łódź", "cp1250"),
        ("„Fuß“", "Windows-1252"),
        ("café", "latin-1"),
        ("Иван", "cp866"),
        ("東京", "cp932"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, encoding):
    path, table = tmp_path / "tasks.csv", f"question\nfirst\nIn {text}?\n"
    path.write_text(table, encoding)
    with pytest.raises(InputError, match=r"tasks\.csv, line 3: the byte .* not UTF-8.*`encoding: cp1250`"):
        task_records(DataSource(split="train", path=path))
    with pytest.raises(InputError, match=r"line 3: .* save the file as UTF-8\.$"):
        read_records(path, expect=["question"])
    for saved in (encoding, "utf-8-sig", "utf-16"):
        path.write_text(table, saved)
        records = task_records(DataSource(split="train", path=path, encoding=encoding))
        assert records[1].fields == {"question": f"In {text}?"}


@pytest.mark.parametrize(
    ("content", "encoding", "complaint"),
    [
        (b"question\nab\x81\n", "cp1250", "line 2: the byte 0x81 after 'ab' is not CP1250"),
        ("question\n\u0a0a\nab".encode("utf-16") + b"c", "utf-8", "line 3: .* after 'ab' is not UTF-16"),
        *(("question\n".encode(name), "utf-8", "line 1: .* zero byte") for name in ("utf-16-le", "utf-32")),
    ],
)
def test_bytes_that_do_not_fit_the_encoding_are_refused(tmp_path, content, encoding, complaint):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(InputError, match=complaint):
        read_records(tmp_path / "rows", expect=["question"], encoding=encoding)


@pytest.mark.parametrize("name", ["ansi-polish", "base64", "", "a\0"])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(ValueError, match="unknown encoding"):
        DataSource(split="train", path="tasks.csv", encoding=name)


def test_utf16_whose_bytes_resemble_utf8_is_read(read):
    assert fields(read("question\n\ua9c3\n".encode("utf-16"))) == [{"question": "\ua9c3"}]


def test_valid_utf8_is_kept_however_garbled_it_looks(read):
    assert fields(read("question\nRenÃ©e\n")) == [{"question": "RenÃ©e"}]


CELL = st.text("ab ,;|\t\n\"'é{[#", min_size=1).map(lambda text: f"<{text}>")


@given(
    st.lists(st.fixed_dictionaries({"question": CELL, "sql": CELL}), min_size=1), st.sampled_from([*FORMATS])
)
def test_whatever_is_written_is_read_back(read, rows, name):
    assert fields(read(FORMATS[name](rows))) == rows


@given(st.sampled_from([*FORMATS]), st.integers(0, 150), st.integers(0, 150), st.binary(max_size=6))
def test_a_damaged_file_gives_records_or_a_message(read, name, start, length, noise):
    content = FORMATS[name](ROWS).encode()
    try:
        records = read(content[:start] + noise + content[start + length :])
    except InputError as error:
        assert "tasks.txt" in str(error)
    else:
        assert all(isinstance(record.fields, dict) and record.line > 0 for record in records)
