"""File forms, sources, the builder, and the round trip."""

import gzip
import io
import json
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jev_dataset
from jev_dataset import JevError, JevWarning
from jev_dataset.io import files, pieces
from jev_dataset.io.reading import read_entries
from jev_dataset.io.writing import write_entries
from jev_dataset.reader import Reader
from jev_dataset.records.record import FEATURES

from ..support.records import FIXTURES, TICKET, canonical_records, exactly, make_records, noul, read, write

RECORDS = [TICKET, noul('café\u2028[au] {lait} \\" #1'), noul("123"), noul(123), noul(123.0)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
FORMS = {
    "lines.jsonl": LINES,
    "windows.jsonl": b"\xef\xbb\xbf# note\r\n\r\n" + LINES.replace(b"\n", b"\r\n"),
    "mac.jsonl": LINES.replace(b"\n", b"\r"),
    "joined.jsonl": LINES.replace(b"\n", b"\n\xef\xbb\xbf"),
    "odd [1] name.txt": LINES.rstrip(),
    "members.jsonl.gz": gzip.compress(LINES[:90]) + gzip.compress(LINES[90:]),
    "frames.jsonl.zst": pa.compress(LINES[:90], "zstd", asbytes=True) + pa.compress(LINES[90:], "zstd", asbytes=True),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty.json.gz": gzip.compress(b"\xef\xbb\xbf# note\n" + json.dumps(RECORDS, indent=2).encode()),
    "jq.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "wrapped.json": LINES.replace(b' "questions"', b'\n "questions"'),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_file_forms(name, streaming, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert exactly(read(tmp_path / name, streaming=streaming)) == exactly(RECORDS)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_read_across_chunks(indent, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 37)
    records = make_records(400) + RECORDS * 60
    assert [item.value for item in files.read_items(io.BytesIO(json.dumps(records, indent=indent).encode()))] == records


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no records"),
        (b"# only a note\n", "no records"),
        (LINES + b'{"state": "caf\xe9"}\n', "line 6: bytes that are not UTF-8: 0xE9"),
        (LINES.decode().encode("utf-16"), "UTF-16"),
        (gzip.compress(LINES * 9)[:-30], "unreadable file"),
        (b"PAR1 and nothing else", "unreadable file"),
        (b'[\n{"state": 1,\n"questions" {}}]', "line 3: broken JSON"),
        (json.dumps(RECORDS).encode()[:-1], "the end of the file"),
        (b"[" * 100_000, "nesting too deep"),
        (b'{"state":' + b"[" * 100_000, "nesting too deep"),
        (b'{"state": ' + b"1" * 5000 + b"}", "line 1: broken JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(content, words, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(JevError, match=f"data.jsonl.*{words}"):
        datasets.load_dataset("jev", data_files=str(tmp_path / "data.jsonl"))


def test_an_endless_element_is_refused_without_building_it(monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 200_000)
    monkeypatch.setattr(files, "_CHUNK", 100)
    monkeypatch.setattr(json.JSONDecoder, "raw_decode", None)
    (item,) = files.read_items(io.BytesIO(b'[{"state": [' + b"{}," * 10**6))
    assert item.value.cause == "record too large"


def test_an_oversized_record_is_refused_and_its_neighbours_survive(monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 100_000)
    for state in ("x" * 300_000, "é" * 60_000):
        lines = [json.dumps(record, ensure_ascii=False) for record in (noul(), noul(state), noul())]
        items = files.read_items(io.BytesIO("\n".join(lines).encode()))
        assert [(item.line, getattr(item.value, "cause", None)) for item in items] == [
            (1, None),
            (2, "record too large"),
            (3, None),
        ]


@given(
    st.sampled_from(list(FORMS.values())) | st.binary(), st.integers(0, 900), st.binary(max_size=6), st.integers(0, 9)
)
def test_any_bytes_give_records_or_our_error(content, at, inserted, removed):
    damaged = content[:at] + inserted + content[at + removed :]
    for entry in read_entries(files.read_items(io.BytesIO(damaged)), "fuzz"):
        assert (
            "fuzz" in str(entry.result) if isinstance(entry.result, JevError) else entry.record.canonical()["questions"]
        )


@given(st.integers(4, 5000), st.binary(min_size=1, max_size=4))
def test_damaged_parquet_gives_records_or_our_error(at, written):
    content = (FIXTURES / "v1" / "records.parquet").read_bytes()
    at %= len(content)
    for entry in read_entries(
        files.read_items(io.BytesIO(content[:at] + written + content[at + len(written) :])), "fuzz"
    ):
        assert (
            "fuzz" in str(entry.result) if isinstance(entry.result, JevError) else entry.record.canonical()["questions"]
        )


@given(st.lists(canonical_records(), min_size=1, max_size=3))
def test_a_record_survives_file_arrow_parquet_file(records):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arrow = jev_dataset.load(write(folder / "in.jsonl", records), split="train")
        assert exactly([jev_dataset.to_record(row) for row in arrow]) == exactly(records)
        arrow.to_parquet(folder / "rows.parquet")
        write_entries(Reader(folder / "rows.parquet").scan("train"), folder / "out.jsonl")
        assert exactly([json.loads(line) for line in (folder / "out.jsonl").read_bytes().splitlines()]) == exactly(
            records
        )


def test_processes_give_the_same_rows_skips_and_lines(tmp_path):
    records = make_records(60)
    path = write(tmp_path / "data.jsonl", [*records[:3], noul(None), *records[3:], noul(label="?")])
    for options in ({"num_proc": 2}, {"num_proc": 2}, {"streaming": True}):  # the second comes from the cache
        with pytest.warns(JevWarning, match=r"(?s)Skipped 2 bad records.*line 4: no state.*line 62, question 'q'"):
            assert read(path, on_error="skip", **options) == records
    with pytest.raises(JevError, match="line 61, question 'q'"):
        read(write(tmp_path / "late.jsonl", [*records, noul(label="?")]), num_proc=2)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n\n"])
def test_pieces_name_the_lines_that_the_whole_file_does(ending, tmp_path):
    twice_bad = {"state": "s", "questions": dict.fromkeys("ab", {"type": "noul", "label": "?"})}
    row = {"state": "s", "question": "?", "kind": "noul", "group_id": 1}
    faults = [twice_bad, row, {**row, "label": "?"}]
    lines = [*map(json.dumps, [noul()] * 9 + faults), "{broken", '{"state": 1, ' + json.dumps(noul())[1:]] * 8
    (tmp_path / "data.jsonl").write_bytes(ending.join(lines).encode())

    def named(parts):
        for piece in parts:
            with open(piece.path, "rb") as file:
                for entry in pieces.read_piece(file, piece, None):
                    if isinstance(entry.result, JevError):
                        yield entry.line, list(map(str, [entry.result, *entry.result.others]))
                    elif entry.repeated_keys:
                        yield entry.line, entry.repeated_keys

    whole = pieces.Piece("data.jsonl", str(tmp_path / "data.jsonl"))
    parts, wanted = [piece for (piece,) in pieces.divide([whole], [7000], 7)], list(named([whole]))
    assert (len(parts), len(wanted)) == (7, 32)
    assert list(named(parts)) == wanted


def test_a_record_of_several_rows_is_never_cut(tmp_path):
    rows = [{"state": "s", "question": f"{number}?", "kind": "noul", "group_id": 1} for number in range(99)]
    (record,) = read(write(tmp_path / "rows.jsonl", rows), num_proc=2)
    assert len(record["questions"]) == 99


def test_skipping_stops_where_the_rest_cannot_be_counted(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(RECORDS).replace("}, {", "} {"))
    with pytest.raises(JevError, match="broken JSON"):
        read(tmp_path / "data.json", on_error="skip")


def test_sources(tmp_path):
    for name in ("train", "dev", "test"):
        write(tmp_path / f"{name}.jsonl", [noul(name)])
    (tmp_path / "train-notes.txt").write_text("not data")
    loaded = jev_dataset.load(tmp_path)
    assert loaded.num_rows == {"train": 1, "validation": 1, "test": 1}
    assert loaded["train"].features == FEATURES
    with pytest.warns(JevWarning, match="train-notes.txt"):
        assert datasets.load_dataset("jev", data_dir=str(tmp_path)).num_rows == loaded.num_rows
    assert read(f"{tmp_path}/t*.jsonl") == [noul("test"), noul("train")]
    assert read({"train": [tmp_path / "dev.jsonl"]}) == [noul("dev")]
    assert read(loaded) == read(list(loaded["train"])) == [noul("train")]
    loaded.save_to_disk(tmp_path / ".saved")
    assert read(tmp_path / ".saved") == [noul("train")]
    write(tmp_path / "more.jsonl", [noul()])
    with pytest.warns(JevWarning, match="more.jsonl"):
        jev_dataset.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent.jsonl"):
        jev_dataset.load("data/absent.jsonl")


def test_a_changed_file_is_read_again(tmp_path):
    for state in ("a", "b"):
        assert read(write(tmp_path / "data.jsonl", [noul(state)])) == [noul(state)]


def test_parquet_in_another_dialect_or_version(tmp_path):
    texts = {"state": '"s"', "questions": json.dumps(noul(label=None)["questions"]), "gold": '{"q": {"label": "true"}}'}
    pq.write_table(pa.Table.from_pylist([texts]), tmp_path / "gold.parquet")
    assert read(tmp_path / "gold.parquet") == read(tmp_path / "gold.parquet", streaming=True) == [noul()]
    pq.write_table(pa.Table.from_pylist([noul()]), tmp_path / "struct.parquet")
    with pytest.warns(JevWarning, match="struct column"):
        assert read(tmp_path / "struct.parquet") == [noul()]
    future = {**jev_dataset.load([noul()])["train"][0], "jev_format": 3}
    with pytest.raises(JevError, match="unknown format version: 3"):
        jev_dataset.to_record(future)


def test_an_edited_column_wins_over_the_remembered_spelling():
    row = jev_dataset.load([TICKET])["train"][0]
    row["questions"][2]["soft"] = [0.0, 0.0, 1.0]
    assert jev_dataset.to_record(row)["questions"]["urgency"]["soft"] == [0.0, 0.0, 1.0]


@pytest.mark.parametrize("state", ['"s"', '"\\u003a"'])
def test_a_repeated_key_is_warned_of(state, tmp_path):
    (tmp_path / "data.jsonl").write_text(f'{{"state": 1, "state": {state}, "questions": {{"q": {{"type": "noul"}}}}}}')
    with pytest.warns(JevWarning, match="line 1: the key 'state' is given twice"):
        assert read(tmp_path / "data.jsonl")[0]["state"] == json.loads(state)
