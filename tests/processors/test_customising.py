"""A loss, weights and metrics of one's own under the stock `Trainer`, and predictions that lead back to records."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments

import jev_dataset
import processors
from jev_dataset import JevError
from processors import JevCollator, Predictor, compute_metrics
from processors.artifacts.frequencies import count_labels
from processors.training.balancing import fit_offsets, with_class_weights

from ..support import custom
from ..support.oracle import assert_close, build, encode, gradients
from ..support.records import flat, make_records, noul, write

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
RECORDS = custom.RECORDS


def trainer_of(model, processor, folder, rows=None, **settings):
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings)
    return Trainer(model, arguments, JevCollator(processor), rows, rows, processor, compute_metrics=compute_metrics)


def weighted(records, weights):
    draws = iter(weights)
    return [
        {**record, "questions": {name: {**asked, "weight": next(draws)} for name, asked in record["questions"].items()}}
        for record in records
    ]


def test_the_view_has_each_question_in_the_records_order_and_gives_the_models_loss():
    model, processor = build(layout="isolated")
    weights = np.random.default_rng(0).integers(0, 4, 100).tolist()
    records = weighted([*RECORDS, noul(label=None)], weights)
    rows = list(encode(processor, records))
    outputs = model(**JevCollator(processor, shuffle_options=True)(rows))
    asked = outputs.by_question()
    singles = [
        model(**JevCollator(processor)([row]))
        for record in records
        for name, question in record["questions"].items()
        for row in encode(processor, [{"state": record["state"], "questions": {name: question}}])
    ]
    assert_close(asked.logits[asked.mask], torch.cat([alone.logits[alone.option_question >= 0] for alone in singles]))
    assert asked.targets[asked.mask].tolist() == [share for row in rows for share in row["gold"]]
    assert asked.types.tolist() == [kind for row in rows for kind in row["question_types"]]
    assert asked.weights.tolist() == weights[: len(singles)]
    assert not asked.logits.softmax(1)[~asked.mask].any() and not asked.targets[~asked.mask].any()
    losses = torch.nn.functional.cross_entropy(asked.logits, asked.targets, reduction="none")
    own = (losses * asked.weights).sum() / (len(singles) - 1)
    assert_close(gradients(own, model), gradients(model(**JevCollator(processor)(rows)).loss, model))


def test_a_loss_of_ones_own_is_exact_under_accumulation(tmp_path):
    custom.run(tmp_path / "whole", 4, 1)
    custom.run(tmp_path / "parts", 1, 4)
    whole, parts = (flat(custom.result(tmp_path / name)) for name in ("whole", "parts"))
    assert parts == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("weight", [-1, "3", True, [1]])
def test_a_bad_weight_is_named(weight, cli):
    write("d.jsonl", [noul("a"), noul("b", weight=weight)])
    said = cli("train", "d.jsonl", "--backbone", "tiny", "-o", "out", status=1).err
    assert "d.jsonl, line 2, question 'q': weight is not a fit number" in said
    assert [warning.line for warning in jev_dataset.validate("d.jsonl").warnings] == [2]


def test_a_table_gives_weights():
    table = pd.DataFrame({"text": list("abc"), "q": [True, False, True], "w": ["0.5", "", "2"]})
    by_question = jev_dataset.from_table(table, "text", {"q": {"weight_column": "w"}})
    assert [jev_dataset.to_record(row)["questions"]["q"].get("weight") for row in by_question] == [0.5, None, 2]
    assert list(jev_dataset.from_table(table, "text", ["q"], weight_column="w")) == list(by_question)
    with pytest.raises(JevError, match="line 2.*weight"):
        jev_dataset.from_table(table.assign(w=["1", "heavy", "1"]), "text", ["q"], weight_column="w")


@pytest.mark.parametrize("layout", ["bi-encoder", "passages"])
def test_a_frozen_head_follows_the_weights_and_stays_true_to_the_frequencies(layout, backbone, tmp_path):
    records = [noul("the same text", label=number < 20, weight=4 if number < 20 else 1) for number in range(200)]
    plain = [noul("the same text", label=number < 20) for number in range(200)]
    plain = {"train": plain, "validation": [{**record, "state": "the same text."} for record in plain]}
    settings = {"option_layout": layout, "freeze_backbone": True}

    def share(data, **more):
        processors.train(data, backbone, tmp_path, **settings, **more)
        predictor = Predictor.from_pretrained(tmp_path)
        return predictor(noul("the same text"))["answers"]["q"]["noul"]

    assert share(records) == pytest.approx(80 / 260, abs=0.02)
    assert share(plain, class_weight="balanced") == pytest.approx(0.1, abs=0.02)


def test_class_weights_are_scikit_learns_and_make_even_odds_best():
    model, processor = build()
    labels = ["a"] * 15 + ["b"] * 4 + ["c"]
    asked = ({"type": "choice", "criteria": ["a", "b", "c"], "label": label} for label in labels)
    data = jev_dataset.load([{"state": "s", "questions": {"q": question}} for question in asked], split="train")
    rows = with_class_weights(processor.encode_dataset(data), dict(count_labels([data]).counts), processor.markers)
    wanted = compute_class_weight("balanced", classes=np.array(list("abc")), y=labels)
    assert rows[0]["class_weights"] == pytest.approx(wanted)
    batch = JevCollator(processor, shuffle_options=True)(list(rows))
    logits = torch.zeros(3, requires_grad=True)
    model.head.forward = lambda *_: processors.modeling.readout.Scores(logits[batch["option_index"].clamp(min=0)])
    model(**batch).loss.backward()
    assert logits.grad.abs().max() < 1e-5
    (offsets,) = fit_offsets(count_labels([data]), []).values()
    assert torch.tensor(list(offsets.values())).softmax(0).tolist() == pytest.approx([0.75, 0.2, 0.05])


def test_decode_follows_split_and_skipped_records(tmp_path):
    model, processor = build(max_len=40, on_overflow="skip")
    too_long = {"id": "long", "state": "s", "questions": {"q": {"type": "noul", "instructions": "word " * 99}}}
    records = [*RECORDS, too_long, {**RECORDS[0], "state": RECORDS[0]["state"].upper()}]
    encoded = processor.encode_dataset(jev_dataset.load(records, split="train"), keep=["id"])
    assert len(encoded) > len(records) and list(dict.fromkeys(encoded["id"])) == [*map(str, range(11)), "long"]
    trainer = trainer_of(model, processor, tmp_path, per_device_eval_batch_size=1, eval_do_concat_batches=False)
    responses = processor.decode(trainer.predict(encoded), records)
    assert flat(responses) == pytest.approx(flat(Predictor(model, processor)(records)), abs=1e-4)
    with pytest.raises(JevError, match="record 2: no prediction"):
        processor.decode(trainer.predict(encoded), [RECORDS[0], noul("never predicted")])


def test_decode_follows_the_models_calibration(router, tmp_path):
    predictor = Predictor.from_pretrained(router)
    records = [{"state": text, "questions": predictor.questions} for text in ("a late parcel", "QZX ###")]
    rows = encode(predictor.processor, records)
    prediction = trainer_of(predictor.model, predictor.processor, tmp_path).predict(rows)
    wanted = predictor(records)
    assert "familiarity" in wanted[0]
    assert flat(predictor.processor.decode(prediction, records)) == pytest.approx(flat(wanted), abs=1e-4)


@pytest.mark.parametrize("form", ["stored", "packed", "mapped stream"])
def test_metrics_by_source_are_those_of_evaluate(form, tmp_path):
    model, processor = build()
    data = jev_dataset.load(RECORDS, split="train", streaming=form == "mapped stream")
    rows = processor.encode_dataset(data.map(lambda row: {"n": 1}), keep=["source", "n"])
    assert next(iter(rows))["n"] == 1
    metrics = trainer_of(model, processor, tmp_path).evaluate(
        processors.pack(rows, processor, 300) if form == "packed" else rows
    )
    wanted = processors.evaluate(Predictor(model, processor), RECORDS, resamples=0).summary
    for name in ("accuracy", "nll"):
        assert metrics[f"eval_source_a_{name}"] == pytest.approx(wanted["by"]["source"]["a"][name], abs=1e-5)
        assert metrics[f"eval_mean_source_{name}"] == pytest.approx(wanted["mean_over_sources"][name], abs=1e-5)


def test_what_an_evaluation_keeps_does_not_grow_with_the_tokens(tmp_path):
    model, processor = build()
    sizes = []
    for words in (1, 200):
        rows = encode(processor, [{**record, "state": "word " * words} for record in make_records(9)])
        prediction = trainer_of(model, processor, tmp_path).predict(rows)
        sizes.append(sum(array.nbytes for array in (*prediction.predictions.values(), prediction.label_ids)))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("direction, metric", [("minimize", "eval_nll"), ("maximize", "eval_accuracy")])
def test_the_default_objective_of_a_search_is_one_metric(direction, metric, tmp_path):
    model, processor = build()
    rows = encode(processor, RECORDS)
    arguments = TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no", disable_tqdm=True)
    parts = {"model_init": lambda: build()[0], "compute_metrics": compute_metrics}
    trainer = Trainer(None, arguments, JevCollator(processor), rows, rows, **parts)
    best = trainer.hyperparameter_search(lambda trial: {}, n_trials=1, direction=direction, backend="optuna")
    assert best.objective == [entry[metric] for entry in trainer.state.log_history if metric in entry][-1]


def test_early_stopping_keeps_the_best_model_and_a_logger_gets_the_metrics(tmp_path):
    model, processor = build()
    rows = processor.encode_dataset(jev_dataset.load(RECORDS, split="train"), keep=["source"])
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 30, "learning_rate": 0.5}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "mean_source_nll", "report_to": "tensorboard"}
    trainer = trainer_of(model, processor, tmp_path, rows, **steps, **best)
    trainer.add_callback(EarlyStoppingCallback(2))
    trainer.train()
    history = [entry["eval_mean_source_nll"] for entry in trainer.state.log_history if "eval_nll" in entry]
    assert len(history) < 30 and history[-1] > min(history)
    assert trainer.evaluate()["eval_mean_source_nll"] == pytest.approx(min(history), abs=1e-5)
    assert any(b"eval/source_a_accuracy" in path.read_bytes() for path in tmp_path.rglob("events.out*"))
