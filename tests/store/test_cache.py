import random
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest

from rollmill.core.errors import InfrastructureError, InputError
from rollmill.store import segments
from rollmill.store.cache import RowCache, namespaces, tidy


def namespace(folder):
    segments.index_of.cache_clear()  # as in a new job
    return RowCache(folder, "samples", "model", str)


def test_the_first_value_of_a_key_stays_through_merges(tmp_path):
    with namespace(tmp_path) as one, namespace(tmp_path) as other:
        for cache, key, value in [(one, "a", "1"), (other, "b", "2"), (one, "b", "late"), (one, "c", "3")]:
            cache.put(key, value)
            cache.flush()
        other.put("c", "late")
    assert dict(namespace(tmp_path).get("abcd")) == {"a": "1", "b": "2", "c": "3"}
    assert len(segments.segments(one.folder)) == 2


def test_racing_writers_all_read_back_the_same_values(tmp_path):
    keys = [str(number) for number in range(30)]

    def fill(writer):
        with namespace(tmp_path) as cache:
            for key in keys:
                if not cache.get([key]):
                    cache.put(key, writer)
                    cache.flush()
            used = dict(cache.get(keys))
            return dict(cache.get(keys)) if cache.was_raced() else used

    with ThreadPoolExecutor(4) as pool:
        views = list(pool.map(fill, "abcd"))
    assert views == [dict(namespace(tmp_path).get(keys))] * 4


def test_a_flipped_byte_is_caught_and_costs_only_that_file(tmp_path, capsys):
    for key in "ab":
        with namespace(tmp_path) as cache:
            cache.put(key, key * 10)
    first = segments.segments(cache.folder)[0]
    first.write_bytes(first.read_bytes().replace(b"a" * 10, b"aaaaXaaaaa"))
    assert dict(cache.get("ab")) == {"b": "b" * 10}
    assert "is torn" in capsys.readouterr().err


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with namespace(tmp_path) as cache:
        cache.put("a", "1")
    (segment,) = segments.segments(cache.folder)
    pq.write_table(pq.read_table(segment).replace_schema_metadata({"rollmill.format": "99"}), segment)
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        cache.get("a")
    assert segment.exists()


def in_a_process(folder, statements, **options):
    opening = (
        "import os, pathlib, sys, time\n"
        "from rollmill.store.cache import RowCache\n"
        "with RowCache(pathlib.Path(sys.argv[1]), 'samples', 'model', str) as cache:\n"
    )
    command = [sys.executable, "-c", f"{opening}    {statements}", folder]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_rows_reach_the_disk_without_waiting_for_more_or_for_the_end(tmp_path):
    wait = "while not list(cache.folder.glob('*.parquet')): time.sleep(0.05)"
    killed = in_a_process(tmp_path, f"cache.put('a', '1')\n    {wait}\n    os.kill(os.getpid(), 9)")
    assert killed.returncode == -signal.SIGKILL
    assert dict(namespace(tmp_path).get("a")) == {"a": "1"}


def test_a_full_disk_is_named_and_earlier_rows_survive(tmp_path):
    full = in_a_process(
        tmp_path,
        "cache.put('a', '1'); cache.flush(); cache.put('b', os.urandom(100_000).hex())",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert "InfrastructureError: Cannot write to" in full.stderr
    assert dict(namespace(tmp_path).get("ab")) == {"a": "1"}
    assert len(list(namespace(tmp_path).folder.iterdir())) == 1


def test_no_flipped_byte_escapes_as_a_crash_or_a_wrong_value(tmp_path):
    with namespace(tmp_path) as cache:
        cache.put("a", "value")
    (segment,) = segments.segments(cache.folder)
    whole = segment.read_bytes()
    for place in range(len(whole)):
        segment.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        assert dict(namespace(tmp_path).get("a")) in ({}, {"a": "value"})


def merged_namespace(folder, rows):
    with namespace(folder) as cache:
        for position, (key, value) in enumerate(rows.items(), 1):
            cache.put(key, value)
            if position % 10 == 0:
                cache.flush()
    (segment,) = segments.segments(cache.folder)
    return segment


ROWS = {f"key {number}": f"value {number}" for number in range(30)}


def test_after_a_flipped_bit_in_a_merged_file_what_was_found_stays_and_the_rest_heals(tmp_path):
    segment = merged_namespace(tmp_path, ROWS)
    whole, losses = segment.read_bytes(), set()
    for bit in random.Random(0).sample(range(len(whole) * 8), 300):
        for path in segment.parent.iterdir():
            path.unlink()
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        segment.write_bytes(damaged)
        try:
            early = dict(namespace(tmp_path).get(["key 0"]))
        except InputError as error:  # the bit was in the format's number
            assert str(segment) in str(error)
            continue
        with namespace(tmp_path) as cache:
            found = dict(cache.get(ROWS))
            assert early.items() <= found.items() <= ROWS.items()
            for key in ROWS.keys() - found.keys():
                cache.put(key, ROWS[key])
            assert dict(cache.get(ROWS)) == ROWS
        losses.add(len(ROWS) - len(found))
    assert {0, 10, 30} <= losses


def test_pruning_drops_damaged_rows_and_keeps_their_new_copies(tmp_path, capsys):
    segment = merged_namespace(tmp_path, ROWS)
    values = pq.read_metadata(segment).row_group(1).column(1)
    damaged = bytearray(segment.read_bytes())
    damaged[values.data_page_offset + values.total_compressed_size - 1] ^= 1
    segment.write_bytes(damaged)
    with namespace(tmp_path) as cache:
        lost = ROWS.keys() - cache.get(ROWS).keys()
        for key in lost:
            cache.put(key, ROWS[key])
    assert len(lost) == 10
    tidy(*namespaces(tmp_path))
    assert f"{segment} is torn" in capsys.readouterr().err
    assert dict(namespace(tmp_path).get(ROWS)) == ROWS
    assert not capsys.readouterr().err


def test_a_reader_keeps_its_own_rows_and_those_it_began_with_while_others_merge(tmp_path):
    with namespace(tmp_path) as reader:
        with namespace(tmp_path) as writer:
            for key in "abc":
                writer.put(key, key)
                writer.flush()
            assert not reader.get("z")
        for key in "def":  # these files take the numbers that the merge has freed
            reader.put(key, key)
            assert reader.get(key)[key] == key
            reader.flush()
            assert dict(reader.get(["b", key])) == {"b": "b", key: key}
        assert dict(reader.get("abcdef")) == {key: key for key in "abcdef"}


def test_a_small_lookup_reads_one_row_group_and_a_miss_reads_none(tmp_path, monkeypatch):
    merged_namespace(tmp_path, ROWS)
    cache, reads, read = namespace(tmp_path), [], pq.ParquetFile.read_row_group
    cache.get(["key 0"])

    def counted(file, number, *arguments, **options):
        reads.append(number)
        return read(file, number, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", counted)
    found = [dict(cache.get([key])) for key in ("key 25", "absent", "key 26")]
    assert (found, reads) == ([{"key 25": "value 25"}, {}, {"key 26": "value 26"}], [2])


def test_a_merge_of_files_that_another_has_merged_loses_nothing(tmp_path):
    with namespace(tmp_path) as cache:
        for key in "abc":
            cache.put(key, key)
            cache.flush()
        segments.merge(cache.folder, set(segments.segments(cache.folder)[1:]))
    assert dict(cache.get("abc")) == {key: key for key in "abc"}


def test_a_dangling_link_is_an_error_not_a_hang(tmp_path):
    cache = namespace(tmp_path)
    cache.folder.mkdir(parents=True)
    (cache.folder / "000000000001.parquet").symlink_to("nowhere")
    with pytest.raises(InfrastructureError, match="Cannot read the cache"):
        cache.get("a")
