"""Records are data: the stock methods of `datasets` work on them, and `jev_dataset.map` edits them as plain dicts."""

from functools import partial

import datasets
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jev_dataset
from jev_dataset import JevError
from processors import ByteTokenizer, JevProcessor

from ..support.records import FIXTURES, TICKET, canonical_records, exactly, noul, read, write

RECORDS = [
    {"id": 7, **noul("seven", label=True), "source": "faq", "group_id": "g1"},
    {**noul("plain"), "_meta": {"source": "mail", "group_id": 3}},
    {"ID": "x", **noul({"text": "nested"}, label=False), "group": "other"},
    noul("bare"),
]


def plain(data):
    return list(map(jev_dataset.to_record, data))


@pytest.fixture(params=[False, True], ids=["stored", "stream"])
def data(request):
    return jev_dataset.load(RECORDS, split="train", streaming=request.param)


def test_the_key_columns_show_what_the_records_say(data):
    keys = [(row["id"], row["source"], row["group"]) for row in data]
    assert keys == [("7", "faq", "g1"), (None, "mail", "3"), ("x", None, "other"), (None, None, None)]
    assert exactly(plain(data)) == exactly(RECORDS)


def test_stock_methods_keep_the_records(data, tmp_path):
    in_turn = datasets.interleave_datasets([data, data])  # a stream ends as soon as one of its parts does
    for edited, wanted in [
        (data.filter(lambda row: row["source"] == "faq"), RECORDS[:1]),
        (data.filter(lambda row: False), []),
        (data.map(lambda row: {}), RECORDS),
        (data.shuffle(seed=0), plain(data.shuffle(seed=0))),
        (datasets.concatenate_datasets([data, data]), RECORDS * 2),
        (in_turn, [record for record in RECORDS for _ in range(2)][: max(7, len(list(in_turn)))]),
    ]:
        assert exactly(plain(edited)) == exactly(wanted)
        processor = JevProcessor(ByteTokenizer())
        fresh = jev_dataset.load(wanted, split="train") if wanted else []
        ids = [row["input_ids"] for row in processor.encode_dataset(fresh)] if wanted else []
        assert [row["input_ids"] for row in processor.encode_dataset(edited)] == ids
        if wanted:
            jev_dataset.save(edited, tmp_path / "out.jsonl")
            assert exactly(read(tmp_path / "out.jsonl")) == exactly(wanted)


def test_added_and_edited_columns_become_fields(data, tmp_path):
    edited = data.add_column("weight_class", [1, None, 3, 4]).map(lambda row: {"source": f"new {row['source']}"})
    sources = ["new faq", "new mail", "new None", "new None"]
    wanted = [{**record, "source": source} for record, source in zip(RECORDS, sources)]
    wanted = [record | ({"weight_class": size} if size else {}) for record, size in zip(wanted, [1, None, 3, 4])]
    assert plain(edited) == wanted
    jev_dataset.save(edited, tmp_path / "out.parquet")
    jev_dataset.push(edited, "org/name", dry_run=tmp_path / "hub")
    assert (
        read(tmp_path / "out.parquet") == read(tmp_path / "hub") == plain(jev_dataset.load(edited)["train"]) == wanted
    )
    assert pq.read_table(tmp_path / "out.parquet")["source"].to_pylist() == sources


def test_a_column_that_was_edited_in_parquet_wins(tmp_path):
    jev_dataset.load(RECORDS, split="train").map(lambda row: {"id": "same"}).to_parquet(tmp_path / "d.parquet")
    assert [row["id"] for row in jev_dataset.load(tmp_path / "d.parquet", split="train")] == ["same"] * 4


def test_rows_of_format_1_work_everywhere():
    old = datasets.Dataset(pq.read_table(FIXTURES / "v1" / "records.parquet"))
    assert old[0]["jev_format"] == 1 and "id" not in old.column_names
    assert plain(old) == plain(jev_dataset.map(old, dict)) == [TICKET]
    assert jev_dataset.load(old)["train"]["id"] == [TICKET["id"]]
    processor = JevProcessor(ByteTokenizer())
    assert list(processor.encode_dataset(old)) == list(processor.encode_dataset(jev_dataset.load([TICKET])["train"]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda row: {"state": row["state"].strip('"') + " more"},
        lambda row: {"state": {"text": "an object"}},
        lambda row: {"questions": {"q": {"type": "noul"}}},
        lambda row: {"jev_format": None},
        lambda row: {"questions": [{"name": "q", "type": "noul"}]},
    ],
)
def test_a_stock_map_that_damages_rows_is_sent_to_ours(damage, data, tmp_path):
    damaged = data.map(damage)
    for use in (
        plain,
        lambda rows: list(JevProcessor(ByteTokenizer()).encode_dataset(rows)),
        lambda rows: jev_dataset.save(rows, tmp_path / "out.jsonl"),
        lambda rows: list(jev_dataset.load(rows)["train"]),
        lambda rows: list(jev_dataset.map(rows, dict)),
    ):
        with pytest.raises(JevError, match=r"jev_dataset\.map"):
            use(damaged)


@given(st.lists(canonical_records(), min_size=1, max_size=3))
def test_mapping_nothing_changes_nothing(records):
    data = jev_dataset.load(records, split="train", dialect="jev")
    assert list(jev_dataset.map(data, dict)) == list(data)


def test_map_edits_drops_and_multiplies(data):
    def edit(record):
        return (
            None if record["state"] == "plain" else [record, {**record, "state": "copy"}] if "id" in record else record
        )

    assert plain(jev_dataset.map(data, edit)) == [RECORDS[0], {**RECORDS[0], "state": "copy"}, *RECORDS[2:]]
    assert list(jev_dataset.map(jev_dataset.map(data, lambda record: None), edit)) == []


@pytest.mark.parametrize("result", ["text", {"state": "no questions"}, [noul(), noul(label="perhaps")]])
def test_a_bad_result_names_its_row(result, data):
    with pytest.raises(JevError) as caught:
        list(jev_dataset.map(data, lambda record: result if record["state"] == "bare" else record, batch_size=3))
    assert caught.value.line == 4


def test_map_has_the_cache_and_processes_of_datasets(tmp_path):
    jev_dataset.save(RECORDS, tmp_path / "d.jsonl")
    data = jev_dataset.load(tmp_path / "d.jsonl")
    calls = tmp_path / "calls"

    def edit(record):
        with calls.open("a") as file:
            file.write("x")
        return {**record, "state": [record["state"]]}

    results = [jev_dataset.map(data, edit, num_proc=2)["train"] for _ in range(2)]
    assert calls.read_text() == "xxxx"
    assert plain(results[0]) == plain(results[1]) == [{**record, "state": [record["state"]]} for record in RECORDS]


def test_to_pandas_has_a_row_for_each_question():
    score = {"type": "score", "criteria": ["low", "high"], "soft": [1, 3]}
    choice = {"type": "choice", "criteria": ["a", "b"], "label": "b"}
    frame = jev_dataset.to_pandas([RECORDS[0], {"state": {"k": 1}, "questions": {"s": score, "c": choice}}])
    assert frame[["id", "source", "state", "question", "type", "options", "label"]].values.tolist() == [
        [7, "faq", "seven", "q", "noul", [False, True], True],
        [None, None, {"k": 1}, "s", "score", ["low", "high"], 1],
        [None, None, {"k": 1}, "c", "choice", ["a", "b"], "b"],
    ]
    assert jev_dataset.to_pandas({"train": RECORDS[:1], "test": RECORDS[1:2]})["split"].tolist() == ["train", "test"]


@pytest.mark.parametrize("option", ["cache_file_name", "new_fingerprint"])
def test_each_split_has_a_cache_of_its_own(option, tmp_path):
    write(tmp_path / "train.jsonl", [noul(f"{option} {number}") for number in range(3)])
    write(tmp_path / "test.jsonl", [noul("held out")])
    data = jev_dataset.load(tmp_path)
    processor = JevProcessor(ByteTokenizer())
    for name, job in [("map", partial(jev_dataset.map, function=dict)), ("encode", processor.encode_dataset)]:
        given = {option: name if option == "new_fingerprint" else str(tmp_path / f"{name}.arrow")}
        wanted = {split: list(rows) for split, rows in job(data).items()}
        for _ in range(2):
            assert {split: list(rows) for split, rows in job(data, **given).items()} == wanted
