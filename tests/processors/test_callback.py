"""What the model learns from its batches, and what takes the collator among `Trainer`'s callbacks."""

import pickle

import datasets
import numpy as np
import pytest
import torch
from transformers import Trainer, TrainingArguments

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors import ByteTokenizer, JevCollator, JevProcessor, PackedDecisionModel, Predictor
from processors.artifacts.frequencies import count_labels
from processors.artifacts.questions import QuestionCounts, QuestionSet
from processors.training.balancing import with_class_weights

RECORDS = example_records()["train"][:16]


@pytest.fixture
def trainer_of(backbone, tmp_path):
    processor = JevProcessor.from_backbone(backbone)
    encoded = processor.encode_dataset(jev_dataset.load(RECORDS))["train"]

    def make(as_callback, collating=None, compute_loss_func=None, **arguments):
        collator = JevCollator(processor, **collating or {})
        arguments = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True, **arguments}
        return Trainer(
            PackedDecisionModel.from_backbone(backbone, processor),
            TrainingArguments(tmp_path, **arguments),
            collator,
            encoded,
            encoded,
            processor,
            callbacks=[collator] * as_callback,
            compute_loss_func=compute_loss_func,
        )

    return make


def test_a_plain_run_knows_its_questions_and_states_and_touches_no_callback(trainer_of, tmp_path):
    trainer = trainer_of(False)
    before = list(trainer.callback_handler.callbacks)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    predictor = Predictor.from_pretrained(tmp_path / "model")
    assert trainer.callback_handler.callbacks == before
    assert list(predictor.questions) == list(RECORDS[0]["questions"])
    assert predictor.trained_on.is_whole and len(predictor.trained_on) == len({each["state"] for each in RECORDS})


def test_only_training_gets_changed_batches_in_any_process(trainer_of):
    trainer = trainer_of(True, {"shuffle_options": True, "max_options": 2})
    rows = list(trainer.eval_dataset)[:8]
    plain = JevCollator(trainer.processing_class)(rows)
    for _ in range(2):
        in_worker = pickle.loads(pickle.dumps(trainer.data_collator))(rows)
        for batch in (next(iter(trainer.get_eval_dataloader())), in_worker):
            assert torch.equal(batch["input_ids"], plain["input_ids"]) and batch["labels"].shape == (8, 3)
        trainer.train()


@pytest.mark.parametrize("collating", [{"shuffle_options": True}, {"max_options": 2}, {"drop_tokens": 0.5}])
def test_without_the_callback_a_changed_batch_is_trained_on_and_never_scored(trainer_of, collating):
    trainer = trainer_of(False, collating)
    trainer.train()
    with pytest.raises(ValueError, match="callbacks"):
        trainer.evaluate()


@pytest.mark.parametrize("as_callback", [False, True])
def test_a_resumed_record_is_whole_or_says_that_it_is_not(trainer_of, as_callback, tmp_path):
    first = trainer_of(as_callback)
    first.train()
    resumed = trainer_of(as_callback)
    resumed.train(str(tmp_path / "checkpoint-1"))
    record = resumed.model.recorder.trained_on
    assert record.is_whole == as_callback
    assert np.array_equal(record.digests, first.model.recorder.trained_on.digests) == as_callback


def test_smoothing_is_refused_and_a_loss_of_ones_own_is_not(trainer_of):
    for as_callback in (False, True):
        with pytest.raises(ValueError, match="label_smoothing_factor"):
            trainer_of(as_callback, label_smoothing_factor=0.1).train()
    trainer_of(False, compute_loss_func=lambda outputs, *_, **__: outputs.by_question().logits[:, 0].sum()).train()


def long_questions(number):
    wide = {"type": "choice", "instructions": "Which?", "criteria": [f"option {at}" * 5 for at in range(30)]}
    own = {"type": "noul", "instructions": f"Is it {number}? " * 20, "label": True}
    return {"wide": {**wide, "label": wide["criteria"][min(number % 4, 1)]}, f"own {number}": own}


@pytest.mark.parametrize("names", [["wide"], None])
def test_rows_spell_few_questions_and_lose_none(names):
    asked = map(long_questions, range(1500))
    records = [
        {"state": f"text {number}", "questions": {name: questions[name] for name in names or questions}}
        for number, questions in enumerate(asked)
    ]
    loaded = jev_dataset.load(records)["train"]
    processor = JevProcessor(ByteTokenizer())
    encoded = processor.encode_dataset(loaded)
    assert encoded.data["asked"].nbytes < 0.05 * encoded.data.nbytes
    counts = QuestionCounts()
    counts.add_sequences(processors.pack(encoded.shuffle(seed=0), processor, 8000), 1500)
    assert counts.question_set() == QuestionSet.of([loaded], None)
    weighted = with_class_weights(encoded, dict(count_labels([loaded]).counts), processor.markers)
    np.testing.assert_allclose(np.array(weighted["class_weights"])[:, :3], [[2, 2 / 3, 1]] * 1500, rtol=1e-6)


def test_questions_whose_text_was_filtered_away_count_as_unknown():
    records = [{"state": f"text {number}", "questions": {"q": long_questions(number)["wide"]}} for number in range(99)]
    encoded = JevProcessor(ByteTokenizer()).encode_dataset(jev_dataset.load(records))["train"]
    unspelled = datasets.Dataset.from_list([row for row in encoded if len(row["asked"][0]) == 8], encoded.features)
    counts = QuestionCounts()
    counts.add_sequences(unspelled, 99)
    assert len(unspelled) > 9 and counts.question_set() == QuestionSet()


def test_a_subclass_that_drops_the_count_still_gets_no_metrics_of_changed_batches(trainer_of):
    trainer = trainer_of(False, {"max_options": 2})
    trainer.compute_loss = lambda model, inputs, **_: ((outputs := model(**inputs)).loss, outputs)
    trainer.compute_metrics = processors.compute_metrics
    with pytest.raises(ValueError, match="callbacks"):
        trainer.evaluate()


def test_a_collator_that_follows_another_trainer_is_refused(trainer_of):
    second = trainer_of(False)
    second.data_collator = trainer_of(True, {"shuffle_options": True}).data_collator
    with pytest.raises(ValueError, match="follows another Trainer"):
        second.train()
