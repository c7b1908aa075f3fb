"""What is read is what the file holds now, and what is written keeps its permissions."""

import io
import json
import os
import stat
from pathlib import Path

import datasets
import pytest

import jev_dataset
from jev_dataset import JevError, JevWarning
from jev_dataset.io import files, outputs, writing
from jev_dataset.records import questions
from jev_dataset.records.values import is_rounded

from ..support.records import noul, read, write


@pytest.mark.parametrize("count", [3, 5])
def test_a_file_rewritten_with_its_old_time_is_read_again(count, tmp_path):
    path, prints = tmp_path / "data.jsonl", set()
    for records in ([noul("a")] * 3, [noul("b")] * count, [noul("a")] * 3):
        os.utime(write(path, records), ns=(10**18, 10**18))
        assert read(path) == records
        loaded = datasets.load_dataset("jev", data_files=str(path), split="train")
        assert loaded.map(lambda row: {"copy": row["state"]})["copy"][0] == json.dumps(records[0]["state"])
        prints.add(loaded._fingerprint)
    assert len(prints) == 2


@pytest.mark.parametrize(
    "number, rounded",
    [
        ("1e-400", True),
        ("0.1234567890123456789012", True),
        ("9007199254740993.0", True),
        ("1e-99999999999999999999", True),
    ]
    + [
        (exact, False)
        for exact in ("0.0", "-0e9", "0.10000000000000001", "0.30000000000000004", "1.500000000000000000000")
    ],
)
def test_a_rounded_number_is_named(number, rounded, tmp_path, recwarn):
    path = tmp_path / "data.jsonl"
    path.write_text("\n" + json.dumps(noul({"x": "N"})).replace('"N"', number))
    assert read(path)[0]["state"] == {"x": float(number)} and is_rounded(number) == rounded
    assert [f"line 2: '{number}'" in str(each.message) for each in recwarn if each.category is JevWarning] == [
        True
    ] * rounded
    assert [each.cause for each in jev_dataset.validate(path).warnings] == ["rounded number"] * rounded


def test_small_values_behind_a_large_one_are_not_each_taken_for_large(monkeypatch):
    scanned, check = [], files.is_unfinished
    monkeypatch.setattr(files, "_CHUNK", 64)
    monkeypatch.setattr(files, "is_unfinished", lambda text: scanned.append(len(text)) or check(text))
    values = [noul("x" * 70_000), *map(noul, range(3000))]
    text = json.dumps(values, indent=1).encode()
    items = list(files.read_items(io.BytesIO(text)))
    assert [item.value for item in items] == values and sum(scanned) < len(text)
    assert items[-1].line == text[: text.rindex(b"\n {")].count(b"\n") + 2


def test_soft_by_level_name_looks_at_each_name_once():
    class Counted(str):
        looks = 0

        def __eq__(self, other):
            Counted.looks += 1
            return str.__eq__(self, other)

        __hash__ = str.__hash__

    names = [Counted(f"level {n}") for n in range(300)]
    assert questions.distribution("score", {f"Level {n}": n for n in range(300)}, names, "soft") == list(range(300))
    assert Counted.looks <= 600


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_record_that_grows_past_the_limit_is_not_written(name, tmp_path, monkeypatch):
    record = {"state": "x" * 20_000, "questions": {"q": {"type": "choice", "criteria": ["a", "b"]}}}
    monkeypatch.setattr(writing, "MAX_RECORD_BYTES", len(json.dumps(record, separators=(",", ":"))))
    with pytest.raises(JevError, match="line 1: record too large"):
        jev_dataset.save([record], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_replaced_output_keeps_its_permissions(tmp_path):
    path = Path(write(tmp_path / "out.jsonl", [noul()]))
    path.chmod(0o600)
    jev_dataset.save([noul("new")], path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_empty_folder_is_replaced_as_windows_allows(tmp_path, monkeypatch):
    def replace(new, target):
        assert not os.path.isdir(target)
        os.rename(new, target)

    monkeypatch.setattr(os, "replace", replace)
    (tmp_path / "out").mkdir()
    with outputs.staged_folder(tmp_path / "out") as folder:
        (folder / "file").touch()
    assert (tmp_path / "out" / "file").exists()
