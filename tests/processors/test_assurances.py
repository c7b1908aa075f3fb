"""No figure, threshold or saved file claims more than was measured, or holds more than it should."""

import inspect
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import Trainer, TrainingArguments

import jev_dataset
import processors
from jev_dataset import JevWarning
from jev_dataset.records.record import copy_digest
from processors import JevCollator, Predictor, pack
from processors.artifacts.folder import TRAINED_ON_FILE, read_trained_on

from ..support.oracle import build, encode
from ..support.records import FIXTURES, TICKET, write
from ..support.tickets import QUICK, SETTINGS, tickets

TINY = {"backbone": "tiny", "max_steps": 2, "save_strategy": "no"}


def records_of(frame):
    return [jev_dataset.to_record(row) for row in jev_dataset.from_table(frame, **SETTINGS)]


def digests(records):
    return sorted({copy_digest(json.dumps(record["state"])) for record in records})


def stock_trainer(model, processor, rows, folder, collator=None, **arguments):
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return Trainer(
        model,
        TrainingArguments(folder, **quiet | arguments),
        data_collator=collator or JevCollator(processor),
        processing_class=processor,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=processors.compute_metrics,
    )


def test_with_no_threshold_every_answer_needs_review(cli):
    predict = Predictor.from_pretrained(FIXTURES / "v1" / "model")
    decisions = {(each["needs_review"], each["review_reason"]) for each in predict(TICKET)["answers"].values()}
    assert decisions == {(True, "uncalibrated")}
    cli("predict", FIXTURES / "v1" / "model", write("in.jsonl", [TICKET]), "-o", "out.csv")
    row = pd.read_csv("out.csv").iloc[0]
    assert (row.team_needs_review, row.team_review_reason) == (True, "uncalibrated")


@pytest.mark.parametrize("way", ["encoded", "streaming"])
def test_train_records_its_states(way, tmp_path):
    records = records_of(tickets(40))
    data = write(tmp_path / "train.jsonl", records)
    if way == "encoded":
        data = processors.encode(data, "tiny", tmp_path / "encoded").output
    processors.train(data, output_dir=tmp_path / "model", streaming=way == "streaming", **TINY)
    assert read_trained_on(tmp_path / "model").digests.tolist() == digests(records)
    with pytest.warns(JevWarning, match="trained on 40 of the 40"), pytest.warns(JevWarning, match="not calibrated"):
        assert processors.calibrate(tmp_path / "model", records, error_rate=0.5).thresholds is None


@pytest.mark.parametrize("way", ["rows", "packs", "stream", "adapter"])
def test_the_stock_trainer_records_the_states_that_it_trains_on(way, tmp_path):
    model, processor = build()
    records = records_of(tickets(12))
    unlabelled = {"state": "no label", "questions": {"q": {"type": "noul"}}}
    encode(processor, records_of(tickets(3, 500)))  # it is met first, and never trained on
    rows = encode(processor, [*records, unlabelled])
    rows = pack(rows, processor, 200) if way == "packs" else rows.to_iterable_dataset() if way == "stream" else rows
    if way == "adapter":
        model.backbone.save_pretrained(tmp_path / "base")
        model = processors.add_lora(type(model).from_backbone(tmp_path / "base", processor), processor, 2)
    trainer = stock_trainer(model, processor, rows, tmp_path / "out", max_steps=2)
    trainer.evaluate(encode(processor, records_of(tickets(3, 600))))
    trainer.train()
    trainer.save_model()
    trained_on = Predictor.from_pretrained(tmp_path / "out").trained_on
    assert trained_on.is_whole and trained_on.digests.tolist() == digests(records)


def test_fit_head_records_its_states_and_older_sequences_are_not_vouched_for():
    model, processor = build("bert", layout="bi-encoder")
    records = records_of(tickets(9))
    processors.fit_head(model, processor, encode(processor, records))
    assert model.recorder.trained_on.is_whole and model.recorder.trained_on.digests.tolist() == digests(records)
    model.train()(**JevCollator(processor)(list(encode(processor, records).remove_columns("state_digests"))))
    assert not model.recorder.trained_on.is_whole


def test_a_copy_without_the_hashes_says_so(router, exported, tmp_path):
    stored = json.loads((router / TRAINED_ON_FILE).read_text())["digests"]
    secret = max(map(str, stored.values()), key=len)[:40].encode()
    assert [path.name for path in router.iterdir() if secret in path.read_bytes()] == [TRAINED_ON_FILE]
    assert not any(secret in path.read_bytes() for path in exported.iterdir())
    published = shutil.copytree(router, tmp_path / "copy", ignore=shutil.ignore_patterns("_*"))
    for _ in range(2):
        with pytest.warns(JevWarning, match="no full record of the states"):
            processors.calibrate(published, tickets(60, 3000))


def test_a_processor_is_the_same_after_any_use(tmp_path):
    _, processor = build()
    processor.save_pretrained(tmp_path / "before")
    data = jev_dataset.load(write(tmp_path / "d.jsonl", records_of(tickets(6))), split="train")
    data.map(processor, batched=True, remove_columns=data.column_names)
    processor.encode_dataset(data)
    processor.save_pretrained(tmp_path / "after")
    before, after = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("before", "after")
    )
    assert before == after


def test_test_states_that_are_in_train_are_counted_and_left_out(backbone, tmp_path):
    leaked = tickets(2).assign(text=lambda rows: rows.text.str.upper())
    data = {"train": tickets(60), "test": pd.concat([tickets(40, 500), leaked])}
    with pytest.warns(JevWarning, match="test split shares 2 of the 42 states"):
        run = processors.train(data, backbone, tmp_path, **QUICK)
    assert run.record["metrics"]["records"] == 40
    with pytest.warns(JevWarning, match="trained on 60 of the 60 states"):
        assert processors.evaluate(run.predictor, tickets(60), error_rate=0.5).summary["safe_threshold"] is None


def test_no_closing_figure_is_fitted_on_its_own_rows(backbone, tmp_path):
    """Exactly enough rows for a threshold, so one that is fitted without any of them cannot exist."""
    data = {"train": tickets(90), "validation": tickets(59, 300)}
    settings = QUICK | {"error_rate": 0.05, "unfamiliar_rate": 0}
    run = processors.train(data, backbone, tmp_path, **settings)
    assert run.predictor.policy.thresholds["questions"]["angry"] is not None
    assert processors.evaluate(run.predictor, data["validation"], resamples=0).summary["deployed"]["coverage"] > 0.4
    assert run.evaluation.summary["deployed"]["coverage"] == 0


def test_the_temperature_never_comes_from_test_rows(backbone, tmp_path):
    questions = {"state": "text", "questions": {"team": "Which team?"}}
    settings = {"questions": questions, "option_layout": "bi-encoder", "max_steps": 1}
    run = processors.train(tickets(130), backbone, tmp_path, **settings)
    assert run.record["split"] == "test" and set(run.predictor.policy.temperatures.values()) == {1}
    assert "threshold" not in run.evaluation.to_dict() and "safe_threshold" in run.evaluation.to_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collator_that_is_a_callback_leaves_evaluation_alone(workers, tmp_path):
    model, processor = build()
    rows = encode(processor, [{**TICKET, "state": f"Ticket {number}"} for number in range(4)])
    augmenting = JevCollator(processor, shuffle_options=True, teacher_mix=0.2, max_options=2, drop_tokens=0.5)
    plain = stock_trainer(model, processor, rows, tmp_path).predict(rows)
    trainer = stock_trainer(model, processor, rows, tmp_path, augmenting, dataloader_num_workers=workers)
    assert not torch.equal(augmenting(list(rows))["targets"], JevCollator(processor)(list(rows))["targets"])
    trainer = Trainer(model, trainer.args, augmenting, callbacks=[augmenting])
    np.testing.assert_equal(trainer.predict(rows).predictions, plain.predictions)


FUNCTIONS = [
    function
    for package in (jev_dataset, processors)
    for function in map(package.__dict__.get if package is jev_dataset else processors.__getattr__, package.__all__)
    if inspect.isfunction(function) and function.__name__ != "add_lora"
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_mistyped_keyword_is_refused_before_any_work(function):
    parameters = inspect.signature(function).parameters.values()
    needed = [
        "missing" for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    with pytest.raises(TypeError, match="unexpected keyword argument 'error_rat'"):
        function(*needed, error_rat=0.01)


def test_an_option_that_nothing_would_read_is_refused(trained, data, tmp_path):
    processors.predict(trained, data, tmp_path / "saved.jsonl")
    with pytest.raises(ValueError, match="`max_state` is for a model"):
        processors.evaluate(tmp_path / "saved.jsonl", data, max_state=5)
    with pytest.raises(ValueError, match="`concurrency` is for a server"):
        processors.evaluate(trained, data, concurrency=2)


def test_a_refusal_of_the_token_reaches_every_download(trained, monkeypatch):
    tokens = []

    def cached_file(name, file, token=None, **_):
        tokens.append(token)
        return None if not (trained / file).exists() else str(trained / file)

    def load_tokenizer(name, token=None, **_):
        raise InterruptedError(token)

    monkeypatch.setattr("transformers.utils.cached_file", cached_file)
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", load_tokenizer)
    with pytest.raises(InterruptedError, match="False"):
        processors.predict("org/model", [TICKET], token=False)
    assert set(tokens) == {False}


def labelled(source, instructions, options, label, number):
    question = {"type": "choice", "instructions": instructions, "criteria": options, "label": label}
    return {"state": f"{instructions} {number}", "questions": {"label": question}} | (
        {"source": source} if source else {}
    )


@pytest.mark.parametrize("sources", [("films", "hotels"), (None, None)])
def test_questions_that_share_only_a_name_stay_apart(sources, tmp_path):
    def records(first):
        films = [labelled(sources[0], "Good film?", ["a", "b"], "a", first + n) for n in range(20)]
        return films + [labelled(sources[1], "Good hotel?", ["a", "b"], "b", first + n) for n in range(20)]

    data = {"train": records(0), "validation": records(100), "test": records(200)}
    run = processors.train(data, output_dir=tmp_path, error_rate=0.2, **TINY)
    titles = [f"label ({hint})" for hint in (sources if sources[0] else ("Good film?", "Good hotel?"))]
    assert list(run.predictor.policy.thresholds["questions"]) in (titles, titles[::-1])
    for evaluation in (run.evaluation, processors.evaluate(tmp_path, data, report=tmp_path / "r.html")):
        groups = evaluation.summary["by"]["question"]
        assert {title: group["baseline"]["accuracy"] for title, group in groups.items()} == dict.fromkeys(titles, 1)


@pytest.mark.parametrize("fixed", [0, 3])
def test_a_models_folder_holds_no_text_of_a_single_record(fixed, tmp_path):
    def record(number):
        options = [f"secret {number} {letter}" for letter in "ab"]
        private = {"type": "choice", "instructions": f"secret {number}?", "criteria": options, "label": options[0]}
        shared = {f"q{n}": {"type": "noul", "instructions": f"Shared {n}?", "label": True} for n in range(fixed)}
        return {"state": f"State {number}", "questions": {f"own{number * bool(fixed)}": private, **shared}}

    data = {"train": [*map(record, range(20)), record(0)], "validation": list(map(record, range(20, 55)))}
    run = processors.train(data, output_dir=tmp_path, error_rate=0.5, **TINY)
    assert [path.name for path in tmp_path.iterdir() if b"secret" in path.read_bytes()] == []
    assert list(run.predictor.questions or ()) == [f"q{n}" for n in range(fixed)]
    assert len(json.loads((tmp_path / "label_frequencies.json").read_text())["questions"]) == fixed
