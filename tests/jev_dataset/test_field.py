"""Records as other tools write them, paths as people name them, and labels that must not be lost."""

import os
import re
import warnings

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jev_dataset
from jev_dataset import JevError, JevWarning, load, to_record
from jev_dataset.io.files import from_batches
from jev_dataset.io.pieces import ColumnCheck
from jev_dataset.io.reading import read_entries
from jev_dataset.records.record import SCHEMA, to_table

from ..support.records import TICKET, read, write

TEAM = {"type": "choice", "instructions": "Who?", "criteria": {"sales": None, "help": None}}
RUDE = {"type": "noul", "instructions": "Rude?"}
BARE = {"state": "Hi", "questions": {"team": TEAM}}
HELP, SOFT = {**TEAM, "label": "help"}, {**TEAM, "soft": {"sales": 0.4, "help": 0.6}}


def record(state="Hi", **fields):
    return {"state": state, "questions": {"team": HELP}, **fields}


@pytest.mark.parametrize(
    ("written", "questions"),
    [
        ({**BARE, "_meta": {"gold": {"team": {"probabilities": SOFT["soft"]}}}}, {"team": SOFT}),
        ({**BARE, "gold": {"team": SOFT["soft"]}}, {"team": SOFT}),
        ({**BARE, "gold": {"team": [0.4, 0.6]}}, {"team": SOFT}),
        ({**BARE, "targets": {"team": "help"}}, {"team": HELP}),
        ({"state": "Hi", "questions": {"q": RUDE}, "targets": {"q": 0.25}}, {"q": {**RUDE, "soft": 0.25}}),
        ({"state": "Hi", "questions": [{"name": "team", **HELP}, RUDE]}, {"team": HELP, "q2": RUDE}),
        ({"state": "Hi", "question": TEAM, "label": "help"}, {"question": HELP}),
        ({"state": "Hi", "question": {"id": "team", **TEAM}, "gold": SOFT["soft"]}, {"team": SOFT}),
        ({"state": "Hi", **TEAM, "answer": "help"}, {"question": HELP}),
        (
            {"state": "Hi", "type": "choice", "question": "Who?", "options": ["sales", "help"], "target": "help"},
            {"question": HELP},
        ),
        ({"request": BARE, "expected": {"team": "help"}}, {"team": HELP}),
        (
            {"request": BARE, "response": {"answers": {"team": {"probabilities": SOFT["soft"]}}}},
            {"team": {**TEAM, "teacher": SOFT["soft"]}},
        ),
    ],
)
def test_other_spellings(written, questions):
    (found,) = read([written])
    assert (found["state"], found["questions"]) == ("Hi", questions)


@pytest.mark.parametrize(
    "fields",
    [
        {"targets": ["eu"]},
        {"targets": {"region": "eu"}},
        {"targets": {"team": "sales"}},
        {"_meta": {"gold": True}},
        {"request": {"state": "open"}},
        {"question": {"text": "Why?"}, "type": "mail"},
    ],
)
def test_a_field_of_another_shape_stays_a_field(fields):
    assert read([record(**fields)]) == [record(**fields)]


def test_questions_in_a_file_of_their_own(tmp_path):
    (tmp_path / "q.yaml").write_text("team: {type: choice, instructions: 'Who?', criteria: [sales, help]}")
    lines = [{"state": "Hi", "expected": {"team": "help"}}, {"state": "Hi", "team": "help"}]
    lines += [{"state": "Hi", "questions": {"team": {"label": "help"}}}]
    assert read(write(tmp_path / "d.jsonl", lines), questions=tmp_path / "q.yaml") == [record()] * 3
    with pytest.raises(ValueError, match="name the column of the state"):
        read(lines, questions={"team": "Who?"})


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({**BARE, "judged": {"team": "help"}}, "looks like labels: 'judged'.*`expected`"),
        ({**BARE, "meta": {"dept": "help"}}, "'meta.dept'"),
        ({"state": "Hi", "questions": {"team": {**TEAM, "pick": "help"}}}, "'pick'.*rename it to `label`"),
        ({**BARE, "truth": 1}, "questions without a label: 2 of 2"),
        (record(images=["a.png"]), "'images' is in 2 of the records"),
        ({"state": "Hi", "questions": {"q": {"type": "choice", "criteria": ["a"], "label": "a"}}}, "'q'.*one option"),
    ],
)
def test_what_would_be_lost_is_named(written, words, tmp_path):
    path = write(tmp_path / "d.jsonl", [written] * 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jev_dataset.save(path, tmp_path / "d.parquet")
    for job in (load, load, jev_dataset.stats, lambda _: load(tmp_path / "d.parquet"), lambda _: load([written] * 2)):
        with pytest.warns(JevWarning) as caught:
            job(path)
        assert any(re.search(words, str(each.message)) for each in caught)
    assert any(re.search(words, str(each)) for each in jev_dataset.validate(path).warnings)


def test_labelled_records_load_without_a_word(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", JevWarning)
        load(write(tmp_path / "d.jsonl", [record(images=[], dept="help"), {**BARE, "id": "help", "note": "x"}]))


def test_groups_and_sources_under_meta():
    records = [record(n, _meta={"group_id": n % 20, "source": "ab"[n % 2]}) for n in range(200)]
    sides = [{to_record(row)["state"] % 20 for row in side} for side in jev_dataset.split(records, 0.3, 0.3).values()]
    assert len(sides) == 3 and sum(map(len, sides)) == 20
    assert list(jev_dataset.stats(records).sources) == ["a", "b"]


def states(data):
    return {split: [to_record(row)["state"] for row in rows] for split, rows in data.items()}


def test_paths_are_literal_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run[1]/train", "run[1]/development", "run1/train", "elsewhere/part"):
        os.makedirs(os.path.dirname(name), exist_ok=True)
        write(f"{name}.jsonl", [record(name)])
    (tmp_path / "run[1]/manifest.json").write_text("{}")
    (tmp_path / "run[1]/test").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "run[1]")
    wanted = {"train": ["run[1]/train"], "validation": ["run[1]/development"], "test": ["elsewhere/part"]}
    with warnings.catch_warnings():
        warnings.simplefilter("error", JevWarning)
        assert states(load("run[1]")) == wanted
    assert states(load("run[1]/t*.jsonl")) == {"train": wanted["train"]}
    monkeypatch.chdir("run[1]")
    assert states(load(".")) == states(load(".", streaming=True)) == wanted
    assert states(load("train.jsonl")) == {"train": wanted["train"]}


def test_a_dict_of_splits_takes_any_source_and_a_saved_one_is_left_alone(tmp_path):
    load([record("saved")]).save_to_disk(tmp_path / "saved")
    before = sorted((tmp_path / "saved").rglob("*"))
    sources = {
        "file": write(tmp_path / "a.jsonl", [record("file")]),
        "list": [record("list")],
        "set": load([record("set")], split="train"),
        "saved": tmp_path / "saved",
        "frame": pd.DataFrame([record("frame")]),
    }
    loaded = load(sources)
    assert states(loaded) == {name: [name] for name in sources}
    loaded["saved"].map(lambda row: {"n": 1})
    assert sorted((tmp_path / "saved").rglob("*")) == before


@pytest.mark.parametrize("form", ["numpy", "torch", "pandas", "arrow"])
def test_to_record_under_any_format(form):
    records = [TICKET, {"state": "Hi", "questions": {"team": SOFT, "q": RUDE}}, record()]
    data = load(records, split="train").with_format(form)
    assert [to_record(data[index]) for index in range(3)] == records


ROWS = load(
    [TICKET, record(id=1), {"state": [1.5], "questions": {"q": {**RUDE, "soft": 0.3}}}], split="train"
).to_list()
DAMAGE = {
    "state": ["null", "{", " 1", "1e-400", None, '{"a":1,"a":2}'],
    "extra": ["[]", "{}", '{"assets":[1],"state":null,"questions":null}', '{"id":1}'],
    "jev_format": [1, 3, None],
    "questions": [[], None, [None], ROWS[1]["questions"] * 2],
    "name": [None, "other"],
    "type": ["essay", "Choice", "noul", None],
    "instructions": ["not json", "null", None],
    "options": [["a", "a"], ["a"], [], None, ["a", None]],
    "descriptions": [[], ["{"] * 2, None],
    "label": [-1, 9, 0, None],
    "soft": [[0, 0], [1, -1], [1], [], [float("nan"), 1], [0.2, 0.2], [0.5, 0.5], [None, 1], [-1, 2]],
    "teacher": [[0, 0], [1e308, 1], [0.25, 0.75]],
}


@given(st.integers(0, 2), st.sampled_from([(key, value) for key, values in DAMAGE.items() for value in values]))
def test_a_batch_passes_by_column_only_if_its_rows_read_unchanged(index, damage):
    row, (key, value) = dict(ROWS[index]), damage
    row |= {key: value} if key in row else {"questions": [{**row["questions"][0], key: value}, *row["questions"][1:]]}
    check, sound = ColumnCheck(), pa.RecordBatch.from_pylist(ROWS, SCHEMA)
    assert check.records(sound) is not None
    batch = pa.RecordBatch.from_pylist([*ROWS, row], SCHEMA)
    results = [entry.result for entry in read_entries(from_batches(SCHEMA, [batch]), "f")]
    if any(isinstance(result, JevError) for result in results):
        assert check.records(batch) is None
    elif check.records(batch) is not None:
        assert read(datasets.Dataset(to_table(results))) == read(datasets.Dataset(pa.Table.from_batches([batch])))


def test_parquet_names_a_bad_row_and_can_skip_it(tmp_path):
    rows = ROWS * 900 + [{**ROWS[0], "state": "null"}] + ROWS
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), tmp_path / "d.parquet")
    with pytest.raises(JevError, match="d.parquet, line 2701: no state"):
        load(tmp_path / "d.parquet")
    with pytest.warns(JevWarning, match="Skipped 1 bad"):
        assert load(tmp_path / "d.parquet", split="train", on_error="skip").to_list() == ROWS * 901
