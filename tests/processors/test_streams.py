"""Streams for training, and the jobs that several machines share."""

import itertools
import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import jev_dataset
import processors
from jev_dataset.example import example_records
from jev_dataset.reader import Reader
from processors.inference.teacher import LocalTeacher
from processors.training import streams
from processors.training.streams import Position, ReadBlocks, Shuffled, StoredBlocks, blocks_wanted

from ..support.records import flat, noul, read, write

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
RECORDS = [{"id": number, **record} for number, record in enumerate(example_records()["train"][:40])]


@pytest.fixture(autouse=True)
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sorted_corpus(form, each=100):
    records = [{"source": f"s{n // each:02d}", **noul(f"text {n}")} for n in range(20 * each)]
    if form == "files":
        return [write(f"{n:02d}.jsonl", records[n * each : n * each + each]) for n in range(20)]
    if form == "stream":
        return jev_dataset.load(records)["train"].to_iterable_dataset(20)
    jev_dataset.save(records, name := f"corpus.{form}")
    return name


def shuffled(data, reader=0, readers=1, buffer=128):
    return Shuffled(ReadBlocks(Reader(data), blocks_wanted(readers)), reader, readers, buffer, [0])


@pytest.mark.parametrize("form", ["files", "jsonl", "parquet", "stream"])
def test_a_sorted_corpus_is_mixed_from_the_start(form):
    first = Counter(entry.record.source for entry in itertools.islice(shuffled(sorted_corpus(form)).endless(), 400))
    assert len(first) == 20 and max(first.values()) < 40


@pytest.mark.parametrize("form", ["files", "jsonl.gz", "parquet", "stream"])
@pytest.mark.parametrize("readers", [1, 3])
def test_a_pass_gives_each_record_to_one_reader(form, readers):
    data = sorted_corpus(form, 10)
    shares = [[entry.record.state for entry in shuffled(data, n, readers, 50).one_pass()] for n in range(readers)]
    assert sorted(sum(shares, [])) == sorted(json.dumps(f"text {n}") for n in range(200))
    assert min(map(len, shares)) > 150 / readers


@pytest.mark.parametrize("buffer", [7, 100, 1000])
def test_a_stream_goes_on_from_any_saved_place(buffer):
    rows = jev_dataset.load([noul(str(n)) for n in range(100)])["train"]
    whole = Shuffled(StoredBlocks(rows, 70), 0, 1, buffer, [0])
    items, places = [], []
    for item in itertools.islice(whole.endless(), 330):
        items.append(item)
        places.append(json.dumps(asdict(whole.position)))
    assert sorted(items[100:200]) == list(range(100)) and items[:100] != items[100:200]
    for taken in range(1, 230, 3):
        resumed = Shuffled(StoredBlocks(rows, 70), 0, 1, buffer, [0])
        resumed.position = Position(**json.loads(places[taken - 1]))
        assert list(itertools.islice(resumed.endless(), 100)) == items[taken : taken + 100]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_stream_is_exact_and_not_read_again(backbone, workers, monkeypatch):
    def counting(self, items, seed):
        with open("windows", "a") as log:
            log.write(f"{seed[-1]}\n")
        return window(self, items, seed)

    window = streams.TrainingStream._window
    monkeypatch.setattr(streams, "_WINDOW", 3)
    monkeypatch.setattr(streams.TrainingStream, "_window", counting)
    sources = [
        {"data": write("a.jsonl", RECORDS), "weight": 3},
        {"data": write("b.jsonl", RECORDS[:9]), "teacher_mix": 0.5},
    ]
    options = {
        "source": sources,
        "streaming": True,
        "shuffle_buffer": 5,
        "max_steps": 8,
        "save_steps": 5,
        "dropout": 0.1,
    }
    options |= {"token_budget": 256, "gradient_accumulation_steps": 3, "dataloader_num_workers": workers}
    options |= {"class_weight": "balanced"}
    processors.train(None, backbone, "whole", **options)
    os.remove("windows")
    processors.train(None, backbone, "resumed", resume_from_checkpoint="whole/checkpoint-5", **options)
    assert min(map(int, Path("windows").read_text().split())) >= 2
    os.remove("whole/checkpoint-5/jev_stream_0.json")  # as a kill just after the checkpoint would leave it
    processors.train(None, backbone, "skipped", resume_from_checkpoint="whole/checkpoint-5", **options)
    whole, *others = (load_file(f"{name}/model.safetensors") for name in ("whole", "resumed", "skipped"))
    torch.testing.assert_close(others, [whole, whole], atol=0, rtol=0)


@pytest.mark.parametrize(
    "options, name",
    [({"deepspeed": "zero.json"}, "DeepSpeed"), ({"fsdp": True, "fsdp_config": {"version": 1}}, "FSDP1")],
)
def test_engines_that_may_hang_are_refused_by_name(options, name, trained, monkeypatch):
    from accelerate import Accelerator, DistributedType, PartialState

    with pytest.raises(ValueError, match=f"{name} is not supported"):
        processors.train(RECORDS, "tiny", "out", **options)
    predictor = processors.Predictor.from_pretrained(trained)
    batch = processors.JevCollator(predictor.processor)(
        list(predictor.processor.encode_dataset(jev_dataset.load(RECORDS[:1]))["train"])
    )
    running = vars(Accelerator(cpu=True).state)
    monkeypatch.setitem(
        vars(PartialState()),
        "distributed_type",
        DistributedType.DEEPSPEED if name == "DeepSpeed" else DistributedType.FSDP,
    )
    monkeypatch.setitem(running, "distributed_type", running["distributed_type"])  # so that it is put back
    monkeypatch.setitem(running, "fsdp_plugin", type("Plugin", (), {"fsdp_version": 1}))
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        predictor.model.train()(**batch)


def test_labelled_parts_equal_one_run_and_hold_to_one_teacher(trained, router, cli, monkeypatch):
    data = write("in.jsonl", RECORDS)
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 0):
        monkeypatch.setenv("RANK", str(rank))
        assert cli("label", trained, data, "-o", "parts", "--json").json["records"] in (13, 14)
    monkeypatch.delenv("WORLD_SIZE")
    assert "another teacher" in cli("label", router, data, "-o", "parts", "--num-shards", 3, status=1).err
    finished = processors.label(trained, data, "parts", num_shards=3)
    assert finished.records == 40 and finished.resumed in (26, 27)
    assert flat(read("parts")) == pytest.approx(flat(read(processors.label(trained, data))), abs=1e-5)
    assert len(os.listdir("parts")) == 4


@pytest.mark.parametrize("form", ["records", "csv", "parquet"])
def test_predicted_parts_equal_one_run(form, trained, router):
    table = pd.DataFrame({"text": [record["state"] for record in RECORDS], "note": [None] * 39 + [1.5]})
    table.to_csv("in.csv", index=False)
    table.to_parquet("in.parquet")
    model, data = (trained, RECORDS) if form == "records" else (router, f"in.{form}")
    processors.predict(model, data, "one.parquet")
    for index in (1, 2, 0):
        processors.predict(model, data, "parts", num_shards=3, shard_index=index)
    assert len({pq.read_schema(path).remove_metadata() for path in Path("parts").glob("*.parquet")}) == 1
    pd.testing.assert_frame_equal(pd.read_parquet("parts"), pd.read_parquet("one.parquet"), atol=1e-3)
    processors.predict(model, data, "few", split="train[:2]", num_shards=3)
    assert list(pd.read_parquet("few")) == list(pd.read_parquet("one.parquet"))
    with pytest.raises(FileExistsError, match="another model"):
        processors.predict(processors.Predictor.from_pretrained(model, max_state=5), data, "parts", num_shards=3)


def test_a_journal_is_smaller_than_twice_its_output(trained, monkeypatch):
    def measuring(self, *arguments):
        sizes.append(sum(path.stat().st_size for path in Path().glob(".out.parquet.journal*")))
        return refuse(self)

    sizes, refuse = [], LocalTeacher.refuse_total_failure
    monkeypatch.setattr(LocalTeacher, "refuse_total_failure", measuring)
    processors.label(trained, example_records()["train"][:400], "out.parquet")
    assert 0 < sizes[0] < 2 * os.path.getsize("out.parquet")


def test_answers_agree_with_the_responses_and_the_metrics(trained):
    records = [*RECORDS[:8], {key: RECORDS[8][key] for key in ("state", "questions")}]
    evaluation = processors.evaluate(trained, records, resamples=0)
    answers = evaluation.answers()
    assert list(answers) == ["id", "source", "question", "label", "prediction", "probability", "loss"]
    assert answers["id"].tolist() == np.repeat([*range(8), 9], 3).tolist() and answers["source"].isna().sum() == 3
    assert answers["label"].tolist() == [
        question["label"] for record in records for question in record["questions"].values()
    ]
    teams = [response["answers"]["team"] for response in processors.predict(trained, records)]
    of_team = answers[answers["question"] == "team"]
    assert of_team["prediction"].tolist() == [team["choice"] for team in teams]
    assert of_team["probability"].tolist() == pytest.approx(
        [max(team["probabilities"].values()) for team in teams], abs=1e-5
    )
    assert answers["loss"].mean() == pytest.approx(evaluation.nll)
    assert (answers["label"] == answers["prediction"]).mean() == pytest.approx(evaluation.accuracy)
