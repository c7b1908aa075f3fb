"""Slices, shards and folders of parts. The oracle is one plain read of the whole."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import datasets
import fsspec
import pandas as pd
import pyarrow.parquet as pq
import pytest

import jev_dataset
from jev_dataset import JevError, JevWarning, load, save
from jev_dataset.io.pieces import Piece, divide

from ..support.records import FIXTURES, exactly, make_records, noul, read, write

RECORDS = [{"id": number, **record} for number, record in enumerate(make_records(45))]
TABLE = {"state": "text", "questions": {"kind": "Which kind?"}}


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_groups(path, records, rows):
    pq.write_table(load(records)["train"].data.table, path, row_group_size=rows)
    return path


def source(kind):
    """Return one kind of source, and the options to read it with."""
    lines = "".join(json.dumps(record) + "\r\n" for record in RECORDS)
    rows = [{"state": f"s{n // 3}", "question": f"{n}?", "kind": "noul", "group_id": n // 3} for n in range(45)]
    makers = {
        "lines": lambda: Path("d.jsonl").write_text("# A note\n" + lines, newline="") and "d.jsonl",
        "gzip": lambda: Path("d.jsonl.gz").write_bytes(gzip.compress(lines.encode())) and "d.jsonl.gz",
        "array": lambda: Path("d.json").write_text(json.dumps(RECORDS, indent=1)) and "d.json",
        "rows": lambda: write("d.jsonl", rows),
        "rows in parquet": lambda: pd.DataFrame(rows).to_parquet("d.parquet") or "d.parquet",
        "parquet": lambda: with_groups("d.parquet", RECORDS, 7),
        "files": lambda: [
            with_groups("a.parquet", RECORDS[:3], 2),
            write("b.jsonl", []),
            write("c.jsonl", RECORDS[3:]),
        ],
        "dataset": lambda: load(RECORDS)["train"],
        "list": lambda: RECORDS,
        "table": lambda: (
            Path("d.csv").write_text("text,kind\n" + "".join(f"t{n},k{n // 20}\n" for n in range(45))) and "d.csv"
        ),
    }
    return makers[kind](), TABLE if kind == "table" else {}


KINDS = ["lines", "gzip", "array", "rows", "rows in parquet", "parquet", "files", "dataset", "list", "table"]


@pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_parts_and_slices_equal_one_read(kind):
    data, options = source(kind)
    whole = read(data, **options)
    for count in (4, 23):
        for index in random.Random(0).sample(range(count), count):
            save(data, f"parts{count}", num_shards=count, shard_index=index, **options)
        assert exactly(read(f"parts{count}")) == exactly(whole)
    assert max(pq.read_metadata(path).num_rows for path in Path("parts4").glob("*.parquet")) <= len(whole) // 3 + 1
    assert len(pd.read_parquet("parts23")) == datasets.load_dataset("parts23")["train"].num_rows == len(whole)
    for bounds, chosen in {
        ":5": slice(5),
        "2:9": slice(2, 9),
        "-4:": slice(-4, None),
        "80%:": slice(len(whole) * 4 // 5, None),
    }.items():
        assert [jev_dataset.to_record(row) for row in load(data, split=f"train[{bounds}]", **options)] == whole[chosen]
    save(data, "sliced", split="train[2:]", num_shards=3, **options)
    assert read("sliced") == whole[2:]


def test_shares_cover_each_file_once_and_end_with_files_where_they_can():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.choice([0, 1, 10, 1000, 10**11]) for _ in range(rng.randint(1, 8))]
        files = [Piece(str(number), "") for number in range(len(sizes))]
        pieces = [piece for share in divide(files, sizes, rng.randint(1, 20)) for piece in share]
        for file in files:
            edges = [edge for piece in pieces if piece.name == file.name for edge in (piece.start, piece.stop)]
            assert (edges[0], edges[-1]) == (0, 1) and edges[1:-1:2] == edges[2:-1:2] and edges == sorted(edges)
    assert all(piece.is_whole for share in divide(files[:1] * 4, [95, 100, 110, 101], 2) for piece in share)


def test_a_rerun_writes_only_what_is_missing_and_other_jobs_are_refused():
    data = {"train": write("train.jsonl", RECORDS), "extra": write("extra.jsonl", RECORDS[:2])}
    save(data, "parts", num_shards=3, shard_index=1)
    for unfinished in (
        lambda: load("parts"),
        lambda: load("parts/*.parquet"),
        lambda: datasets.load_dataset("jev", data_dir="parts"),
    ):
        with pytest.raises(JevError, match="lacks part 0, 2 of 3"):
            unfinished()
    first = next(Path("parts").glob("train-*"))
    stamp = first.stat().st_mtime_ns
    assert read(first)
    edited = {**data, "train": write("edited.jsonl", RECORDS[::-1])}
    for other, count, words in [(edited, 3, "other data"), (data, 4, "another number of shards")]:
        with pytest.raises(FileExistsError, match=words):
            save(other, "parts", num_shards=count, shard_index=0)
    assert save(data, "parts", num_shards=3).splits == {"train": 45, "extra": 2} == load("parts").num_rows
    assert first.stat().st_mtime_ns == stamp
    for path in Path("parts").glob("extra-*"):
        path.unlink()
    with pytest.raises(JevError, match="extra split lacks part 0, 1, 2 of 3"):
        load("parts")
    save(edited, "other", num_shards=3)
    shutil.copytree("other", "parts", dirs_exist_ok=True)
    with pytest.raises(JevError, match="parts of different jobs"):
        load("parts")


def test_outputs_spare_their_input_and_an_address_never_becomes_a_folder():
    os.mkdir("data")
    write("data/train.jsonl", RECORDS)
    with pytest.raises(FileExistsError, match="holds other data"):
        save("data", "data", num_shards=2)
    for index in range(2):
        save("data", "data/parts", num_shards=2, shard_index=index)
    assert read("data") == read("data/parts") == RECORDS
    with pytest.raises(ValueError, match="need a folder"):
        save("data", "out.parquet", num_shards=2)
    with pytest.raises(ValueError, match="must be local"):
        jev_dataset.split("data", output="hf://datasets/org/name/split")
    assert os.listdir() == ["data"]


def test_a_launcher_hands_out_the_shards(monkeypatch, cli):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        save(RECORDS, "two")
        cli("convert", write("d.jsonl", RECORDS), "-o", "five", "--num-shards", 5)
        assert [len(list(Path(folder).glob("*.parquet"))) for folder in ("two", "five")] == [[1, 3], [2, 5]][rank]
    assert read("two") == read("five") == RECORDS
    assert "need a folder" in cli("convert", "d.jsonl", "-o", "out.jsonl", status=1).err
    assert save(RECORDS, "own.jsonl").records == 45  # a program may have one rank write a file


def test_errors_in_a_later_shard_name_their_line():
    path = write("d.jsonl", [*RECORDS, noul(label="?")])
    with pytest.raises(JevError, match="d.jsonl, line 46, question 'q'"):
        save(path, "parts", num_shards=3)
    assert len(list(Path("parts").glob("*.parquet"))) == 2
    with pytest.warns(JevWarning, match="Skipped 1 bad record:\n.*line 46"):
        save(path, "parts", num_shards=3, on_error="skip")
    assert read("parts") == RECORDS


def test_any_fsspec_address_takes_files_and_parts(tmp_path, hub):
    root = f"memory://{tmp_path.name}"
    save(RECORDS, f"{root}/one.jsonl.gz")
    save(f"{root}/one.jsonl.gz", f"{root}/parts", num_shards=2, shard_index=1)
    with pytest.raises(JevError, match="lacks part 0 of 2"):
        load(f"{root}/parts")
    save(f"{root}/one.jsonl.gz", f"{root}/parts", num_shards=2)
    assert read(f"{root}/parts") == read(f"{root}/parts", streaming=True) == RECORDS
    assert len(fsspec.filesystem("memory").find(root)) == 4 and not os.listdir()


def test_released_parts_open():
    assert read(FIXTURES / "v5" / "parts") == [noul(f"text {number}") for number in range(4)]


def long_records(count):
    rng = random.Random(0)
    return [noul(rng.randbytes(300).hex()) for _ in range(count)]


@pytest.mark.parametrize("files", [4, 1])
@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_shard_on_the_hub_fetches_only_its_own_bytes(hub, files, form):
    records = long_records(4000)
    make = (lambda name, rows: with_groups(name, rows, 100)) if form == "parquet" else write
    size = len(records) // files
    names = [make(f"train-{n}.{form}", records[n * size : n * size + size]) for n in range(files)]
    repository = hub.create("org/set", {name: Path(name).read_bytes() for name in names})
    total = sum(map(len, repository.files.values()))
    for index in (2, 0, 3, 1):
        hub.fetched.clear()
        save("org/set", "hf://datasets/org/set/parts", num_shards=4, shard_index=index)
        fetched = [(name, count) for name, count in hub.fetched if name in names]
        assert {name for name, _ in fetched} == {names[index % files]}
        assert sum(count for _, count in fetched) < 0.4 * total
    assert read("hf://datasets/org/set/parts") == read("org/set") == records
    assert not os.path.exists("hf:")


def test_a_job_names_the_commit_that_it_began_on(hub):
    jev_dataset.push(RECORDS[:20], "org/set")
    began = hub.repos["org/set"].head
    save("org/set", "hf://datasets/org/new/parts", num_shards=2, shard_index=0)
    jev_dataset.push(RECORDS[20:], "org/set", append=True)
    with pytest.raises(FileExistsError, match=f"other data, which `data_revision='{began}'` reads"):
        save("org/set", "hf://datasets/org/new/parts", num_shards=2)
    save("org/set", "hf://datasets/org/new/parts", num_shards=2, data_revision=began)
    assert read("org/new") == RECORDS[:20] and hub.repos["org/new"].private


@pytest.mark.parametrize("streaming", [False, True])
def test_all_configs_join_and_name_their_records(hub, streaming):
    own = {"source": "own", **noul("c")}
    configs = "\n---\nconfigs:\n- {config_name: all, data_files: '*/train*'}\n"
    configs += "".join(f"- {{config_name: {name}, data_dir: {name}}}\n" for name in "ab") + "---\n"
    files = {"a/train.jsonl": [noul("a"), own], "b/test.jsonl": [noul("t")]}
    texts = {name: "\n".join(map(json.dumps, records)) for name, records in files.items()}
    hub.create(
        "org/set",
        {"README.md": configs, **texts, "b/train.parquet": Path(with_groups("p", [noul("b")], 1)).read_bytes()},
    )
    wanted = [{**noul("a"), "source": "a"}, own, {**noul("b"), "source": "b"}]
    assert read("org/set", config="*", streaming=streaming) == wanted
    assert [row["source"] for row in load("org/set", "*", split="test", streaming=streaming)] == ["b"]
    save("org/set", "out.jsonl", config="*", split="train")
    assert read("out.jsonl") == wanted


def test_many_files_cost_few_calls_and_the_token_reaches_them(hub):
    hub.create("org/set", {f"d/{n:02d}.jsonl": json.dumps(noul(str(n))) for n in range(60)})
    hub.token = "hf_own"
    wanted = [noul(str(n)) for n in range(60)]
    pattern = "hf://datasets/org/set/d/*.jsonl"
    for how in (
        lambda: read(pattern, token="hf_own"),
        lambda: read("hf://datasets/org/set/d", token="hf_own", streaming=True),
        lambda: [
            jev_dataset.to_record(row)
            for row in datasets.load_dataset("jev", data_files=pattern, token="hf_own")["train"]
        ],
    ):
        hub.calls.clear()
        assert how() == wanted
        assert len(hub.calls) <= 6
    hub.fetched.clear()
    assert load("org/set", split="train[:2]", token="hf_own").num_rows == 2
    assert {name for name, _ in hub.fetched} == {"d/00.jsonl", "d/01.jsonl"}
    with pytest.raises(FileNotFoundError, match="that you may read"):
        load(pattern)


def test_mix_keeps_no_copy_of_a_hub_source(hub):
    jev_dataset.push(long_records(1000), "org/set")

    def cached():
        return sum(path.stat().st_size for path in Path(datasets.config.HF_DATASETS_CACHE).rglob("*") if path.is_file())

    before = cached()
    assert jev_dataset.mix([{"data": "org/set", "max_records": 10}]).num_rows == {"train": 10}
    assert cached() - before < 50_000


def test_a_resharded_stream_has_a_shard_for_each_row_group():
    stream = load(with_groups("d.parquet", RECORDS, 5), split="train", streaming=True)
    if not hasattr(stream, "reshard"):
        pytest.skip("this release of datasets cannot reshard")
    assert stream.reshard().num_shards == 9
    assert [jev_dataset.to_record(row) for row in stream.reshard()] == RECORDS


def test_processes_find_what_one_process_does():
    repeated = [RECORDS[0], noul(label="?"), noul(label=None), noul("late"), noul("late", label=False)]
    data = {
        "train": write("train.jsonl", [noul(label="!"), *RECORDS, *repeated]),
        "test": with_groups("t.parquet", RECORDS[:9], 2),
    }
    assert (
        jev_dataset.validate(data, num_proc=3, rejects="a").to_dict()
        == jev_dataset.validate(data, rejects="b").to_dict()
    )
    assert Path("a").read_text() == Path("b").read_text() != ""
    results = []
    for options in ({}, {"num_proc": 3}):
        with pytest.warns(JevWarning) as said:
            counts = jev_dataset.stats(data, on_error="skip", **options).to_dict()
            jev_dataset.push(data, "org/set", dry_run=f"dry{len(options)}", on_error="skip", **options)
        results.append((counts, [str(warning.message) for warning in said], read(f"dry{len(options)}")))
    assert results[0] == results[1]
