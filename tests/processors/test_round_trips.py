"""A table comes back as it went in, and what a model remembers spoils no later file."""

import datetime
import json
import os
import shutil
import sys
import uuid
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Trainer, TrainingArguments

import jev_dataset
import processors
from jev_dataset import JevError, JevWarning
from jev_dataset.example import example_records
from processors import JevCollator, Predictor

from ..support.oracle import build, encode
from ..support.records import FIXTURES, flat, write
from ..support.tickets import QUICK, SETTINGS, tickets


def test_no_path_leads_back_to_an_input(router, cli):
    tickets(3).to_csv("i.csv", index=False)
    write("i.jsonl", example_records()["test"][:2])
    before = Path("i.csv").read_bytes(), Path("i.jsonl").read_bytes()
    for *argv, name in [
        ("predict", router, "i.csv", "-o", "i.csv"),
        ("review", "i.csv", "--model", router, "-o", "i.csv"),
        ("evaluate", router, "i.csv", "--report", "i.csv"),
        ("label", router, "i.jsonl", "-o", "i.jsonl"),
        ("convert", "i.jsonl", "-o", "i.jsonl"),
        ("validate", "i.jsonl", "--rejects", "i.jsonl"),
        ("train", "i.jsonl", "--init-from", router, "-o", os.path.relpath(router)),
    ]:
        assert "is also an input" in cli(*argv, f"nodir/../{name}", status=1).err
    assert before == (Path("i.csv").read_bytes(), Path("i.jsonl").read_bytes()) and not Path("nodir").exists()


def test_parquet_keeps_its_columns(router, cli):
    frame = (
        tickets(4, 900)
        .set_index("id")
        .assign(
            size=pd.Categorical(["s", "l", "s", None], ["s", "m", "l"], ordered=True),
            count=pd.array([1, None, 2**60, 4], "Int64"),
            raw=[b"\xff"] * 4,
            far=float("inf"),
        )
    )
    frame[:2].to_parquet("a.parquet")
    frame[2:].to_parquet("b.parquet")
    for source in (["a.parquet", "b.parquet"], frame):
        processors.predict(router, source, "out.parquet")
        found = pd.read_parquet("out.parquet")
        pd.testing.assert_frame_equal(found[list(frame)], frame)
        assert list(found.team_predicted) == list(frame.team)
    columns = [["my parcel is late"], pa.array([123], pa.time64("ns")), [1], ["x"], [uuid.uuid4().bytes]]
    table = pa.Table.from_arrays(list(map(pa.array, columns)), ["text", "at", "n", "n", ""])
    pq.write_table(table, "odd.parquet")
    processors.predict(router, "odd.parquet", "out.parquet")
    assert pq.ParquetFile("out.parquet").read().select(range(5)).equals(table)
    pq.write_table(pa.table({"text": ["Hi"], "day": [datetime.date.today()]}), "c.parquet")
    processors.predict(router, ["a.parquet", "c.parquet"], "out.parquet")
    assert pq.read_table("out.parquet")["day"].null_count == 2


def test_text_files_keep_their_columns(router, trained, cli):
    Path("t.csv").write_text(",text,n,n\n0,café,1,2\n", encoding="utf-8")
    cli("predict", router, "t.csv", "-o", "out.csv")
    assert Path("out.csv").read_bytes().startswith("\ufeff,text,n,n,team,".encode())
    write("t.jsonl", [{"id": 1, "state": {"a": "late"}, "team": "mine"}, {"id": 2, "team": "x"}])
    cli("predict", trained, "t.jsonl", "-o", "out.csv", "--on-error", "skip")
    assert pd.read_csv("out.csv").loc[0, ["state", "team"]].tolist() == ['{"a":"late"}', "mine"]
    Path("t.csv").write_text("id,text\n7,\n8,Hi\n")
    assert [each["id"] for each in processors.predict(router, "t.csv", on_error="skip")] == ["7", "8"]
    with pytest.raises(JevError, match="too large for Excel"):
        processors.predict(router, pd.DataFrame({"text": ["Hi"], "note": ["😀" * 20_000]}), "out.xlsx")


def test_how_one_file_was_saved_spoils_no_other(backbone, cli):
    Path("t.csv").write_text("café,post\ncash,bank\n", encoding="cp1252")
    saved_as = {"state": "text", "questions": {"team": "?"}, "encoding": "cp1252", "header": ["text", "team"]}
    model = processors.train("t.csv", backbone, "m", **{**QUICK, "questions": saved_as, "error_rate": None}).predictor
    Path("later.csv").write_text("text\ncafé\n", encoding="utf-8")
    assert list(processors.predict(model, "later.csv")) == model(["café"])
    with pytest.warns(JevWarning, match="read as the training table was"):
        assert flat(list(processors.predict(model, "t.csv"))) == pytest.approx(flat(model(["café", "cash"])), abs=1e-5)
    Path("later.csv").write_text("id,body\n1,café\n", encoding="utf-8")
    with pytest.raises(JevError, match="no such column"):
        processors.predict(model, "later.csv")


def test_two_tables_share_their_options_and_two_models_do_not_share_columns(backbone, router, tmp_path):
    frame = tickets(24).rename(columns={"text": "body"})
    given = {**QUICK, "questions": {**SETTINGS, "state": "body", "id": "id", "group": "id"}, "error_rate": None}
    run = processors.train(
        None, backbone, tmp_path, source=[frame[frame.team == "f1"], frame[frame.team != "f1"]], **given
    )
    assert list(run.predictor.questions["team"]["criteria"]) == ["account", "billing", "f1"]
    assert json.loads((tmp_path / "jev_questions.json").read_text())["format_version"] == 3
    both = tickets(12, 900).assign(body=lambda own: own.text, text="Thanks")
    alone = [processors.evaluate(each, both, resamples=0).accuracy for each in (router, tmp_path)]
    found = processors.evaluate(router, both, compare=tmp_path, resamples=0).difference.values["accuracy"]
    assert found == pytest.approx(alone[0] - alone[1]) and found < -0.2


def test_questions_that_read_the_same_are_warned_of(router):
    record = {"state": "Hi", "questions": {"a": {"type": "noul"}, "b": {"type": "noul", "instructions": ""}}}
    with pytest.warns(JevWarning, match="'a' and 'b' have the same"):
        Predictor.from_pretrained(router)(record)
    with pytest.warns(JevWarning, match="'a' and 'b' have the same"):
        encode(build()[1], [record])


@pytest.mark.parametrize("how", ["encode_dataset", "map", "packs", "loaded"])
def test_the_stock_trainer_keeps_the_questions(how, trained, tmp_path):
    data = jev_dataset.load(write(tmp_path / "d.jsonl", example_records()["test"][:8]), split="train")
    for run in ("fresh", "cached"):
        model, processor = build()
        if how == "loaded":
            model, processor = (getattr(Predictor.from_pretrained(trained), name) for name in ("model", "processor"))
        encode(processor, [{"state": state, "questions": {"other": {"type": "noul"}}} for state in "ab"])
        rows = processor.encode_dataset(data)
        if how == "map":
            rows = data.map(processor, batched=True, remove_columns=data.column_names)
        rows = processors.pack(rows, processor, 999) if how == "packs" else rows
        arguments = TrainingArguments(tmp_path / run, use_cpu=True, max_steps=1, save_strategy="no", report_to="none")
        trainer = Trainer(model, arguments, JevCollator(processor), rows, processing_class=processor)
        trainer.train()
        trainer.save_model()
        assert list(Predictor.from_pretrained(tmp_path / run)("Hi")["answers"]) == ["team", "angry", "urgency"]


def test_splits_with_the_same_rows_are_warned_of(backbone, tmp_path):
    records = example_records()["test"][:12]
    with pytest.warns(JevWarning, match="test split shares 12 of the 12 states"):
        processors.train(
            {"train": records, "test": records}, backbone, tmp_path, option_layout="bi-encoder", freeze_backbone=True
        )


@pytest.mark.parametrize("name", ["config.json", "jev_questions.json", "jev_policy.json", "jev_processor.json"])
def test_a_damaged_file_is_named(name, router, cli):
    path = shutil.copytree(router, Path("m")) / name
    whole = json.loads(path.read_text())
    keys = {
        "config.json": ["text_config", "learnt_pairs", "pooling"],
        "jev_questions.json": ["questions", "table"],
        "jev_policy.json": ["measurements", "traffic"],
        "jev_processor.json": ["markers", "prompt"],
    }
    damaged = [
        "",
        "[]",
        "{",
        '{"format_version": 1}',
        *(json.dumps({**whole, key: value}) for key in keys[name] for value in ("x", {"a": 1})),
    ]
    for text in damaged:
        path.write_text(text)
        assert name in cli("predict", "m", write("in.jsonl", [{"state": "Hi"}]), status=1).err, text[:50]


def test_a_model_that_lacks_a_tensor_is_refused(tmp_path):
    path = shutil.copytree(FIXTURES / "v1" / "model", tmp_path / "m") / "model.safetensors"
    save_file({name: torch.clone(each) for name, each in load_file(path).items() if name != "head.key.bias"}, path)
    with pytest.raises(ValueError, match="lacks head.key.bias"):
        Predictor.from_pretrained(path.parent)


def test_review_rows_can_be_found_again(router):
    frame = tickets(3, 900).drop(columns=["team", "angry"]).assign(customer="c7", label="mine")
    row = processors.review(frame, model=router).rows[0]
    assert (row["id"][:3], row["customer"], row["column label"]) == ("t90", "c7", "mine")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's maps")
def test_a_loaded_model_holds_no_file_open(router, tmp_path):
    predictor = Predictor.from_pretrained(shutil.copytree(router, tmp_path / "m"))
    assert predictor("Hi") and str(tmp_path) not in Path("/proc/self/maps").read_text()
