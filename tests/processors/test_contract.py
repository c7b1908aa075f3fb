"""What every registered method must do. A new method is tested here as soon as it is registered."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone, methods, packing

from ..support.oracle import assert_close, encode, logits_of, option_logits
from ..support.records import flat, make_records
from ..support.sentences import save_encoder

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
LONG = {**example_records()["train"][0], "state": " ".join(f"Sentence number {n} is here." for n in range(20))}
RECORDS = [*example_records()["train"][:23], LONG]
ASKED = [*make_records(5), {**LONG, "state": ""}, *RECORDS[-2:]]
# A new layout must say here whether it exports. The passages model of these tests has learnt to weigh them.
EXPORTS_TO_ONNX = dict.fromkeys(["sequential", "isolated", "bi-encoder", "entailment", "entailment-tree"], True)
EXPORTS_TO_ONNX |= dict.fromkeys(["passages", "likelihood", "letters"], False)


@pytest.fixture(scope="module")
def backbones(tmp_path_factory, language_model, classifier):
    """A tiny backbone for each class that a readout may load it with."""
    encoder = save_encoder("bert", tmp_path_factory.mktemp("encoder"), max_position_embeddings=200)
    return {AutoModel: encoder, AutoModelForCausalLM: language_model, AutoModelForSequenceClassification: classifier}


@pytest.fixture(scope="module", params=methods.layout_names())
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def backbone(layout, backbones):
    return backbones[methods.method_of(layout).readout_class().auto_class]


def start(backbone, layout):
    torch.manual_seed(0)
    processor = JevProcessor.from_backbone(backbone, option_layout=layout)
    return PackedDecisionModel.from_backbone(backbone, processor), processor


def stock_trainer(model, processor, folder):
    arguments = TrainingArguments(
        folder, use_cpu=True, learning_rate=3e-3, max_steps=6, save_strategy="no", disable_tqdm=True
    )
    rows = encode(processor, RECORDS)
    return Trainer(
        model, arguments, JevCollator(processor), rows, rows, processor, compute_metrics=processors.compute_metrics
    )


@pytest.fixture(scope="module")
def run(layout, backbone, tmp_path_factory):
    """A finished run, with a checkpoint from its middle, and the settings that gave it."""
    settings = {"option_layout": layout, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "dropout": 0.1}
    folder = tmp_path_factory.mktemp("run")
    return processors.train(RECORDS, backbone, folder, **settings), settings


def test_each_question_gets_the_logits_that_it_gets_alone(run):
    predictor = run[0].predictor
    model, processor = predictor.model, predictor.processor
    singles = [
        {"state": each["state"], "questions": {name: each["questions"][name]}}
        for each in ASKED
        for name in each["questions"]
    ]
    alone = torch.cat([option_logits(model, JevCollator(processor)([row])) for row in encode(processor, singles)])
    packs = processors.pack(encode(processor, ASKED), processor, 1 << 20)
    assert_close(logits_of(model, processor, ASKED), alone)
    assert_close(option_logits(model, JevCollator(processor)(list(packs))).sort()[0], alone.sort()[0])


def test_a_states_vector_does_not_depend_on_its_company(run):
    predictor = run[0].predictor
    together = predictor.logits(jev_dataset.load(RECORDS[:3], split="train").with_format("arrow")[:]).vectors
    if predictor.processor.option_layout == "entailment":  # which reads no state on its own
        assert together is None and predictor.policy.familiarity is None
        return
    alone = predictor.scorer.state_vectors([json.dumps(RECORDS[1]["state"])])[0]
    assert np.abs(together[1] - alone).max() < 1e-4 < np.abs(together[0] - alone).max()


def test_it_trains_under_the_stock_trainer_and_loads_again(layout, backbone, tmp_path):
    trainer = stock_trainer(*start(backbone, layout), tmp_path)
    before = trainer.evaluate()["eval_nll"]
    trainer.train()
    trainer.save_model()
    after = trainer.evaluate()["eval_nll"]
    assert after < before - 1e-4
    assert processors.evaluate(tmp_path, RECORDS, resamples=0, reorder=0).nll == pytest.approx(after, abs=1e-4)


def test_predictions_decode_to_the_predictors_responses(layout, backbone, tmp_path):
    model, processor = start(backbone, layout)
    packs = processors.pack(encode(processor, ASKED).shuffle(seed=0), processor, 400)
    prediction = stock_trainer(model, processor, tmp_path).predict(packs)
    wanted = flat(Predictor(model, processor)(ASKED))
    assert flat(processor.decode(prediction, ASKED)) == pytest.approx(wanted, abs=1e-4)
    outputs = model(**JevCollator(processor)(list(packs)))
    for gathered, direct in zip(processors.by_question(prediction), asked := outputs.by_question()):
        np.testing.assert_allclose(gathered, direct.detach(), atol=1e-4)
    own_loss = torch.nn.functional.cross_entropy(asked.logits, asked.targets)
    assert own_loss.item() == pytest.approx(outputs.loss.item(), abs=1e-5)


def test_a_run_resumes_to_the_same_weights(run, backbone, tmp_path):
    whole, settings = run
    checkpoint = f"{whole.output_dir}/checkpoint-2"
    resumed = processors.train(RECORDS, backbone, tmp_path, resume_from_checkpoint=checkpoint, **settings)
    weights = whole.predictor.model.state_dict()
    torch.testing.assert_close(resumed.predictor.model.state_dict(), weights, atol=0, rtol=0)
    midway = PackedDecisionModel.from_pretrained(checkpoint).state_dict()
    assert not all(torch.equal(midway[name], weights[name]) for name in weights)


def test_it_takes_lora_and_the_adapter_merges(layout, backbone, tmp_path):
    model, processor = start(backbone, layout)
    before = logits_of(model, processor, ASKED).detach()
    trainer = stock_trainer(processors.add_lora(model, processor, 2), processor, tmp_path / "adapter")
    trainer.train()
    trainer.save_model()
    wanted = logits_of(trainer.model.eval(), processor, ASKED)
    assert (wanted - before).abs().max() > 1e-3 and not (tmp_path / "adapter" / "model.safetensors").exists()
    Predictor.from_pretrained(tmp_path / "adapter").save_pretrained(tmp_path / "merged")
    assert_close(logits_of(PackedDecisionModel.from_pretrained(tmp_path / "merged"), processor, ASKED), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_loads_in_half_precision_with_its_head_whole(dtype, run):
    whole, half = run[0].predictor, Predictor.from_pretrained(run[0].output_dir, dtype=dtype)
    assert half.model.backbone.dtype == dtype
    torch.testing.assert_close(half.model.head.state_dict(), whole.model.head.state_dict(), atol=0, rtol=0)
    wanted, given = (logits_of(each.model, each.processor, RECORDS[:4]) for each in (whole, half))
    assert (given - wanted).abs().max() < 0.05 * wanted.abs().max()


def test_it_exports_or_refuses_by_name(run, layout, tmp_path):
    pytest.importorskip("onnxruntime")
    predictor = run[0].predictor
    if not EXPORTS_TO_ONNX[layout]:
        with pytest.raises(UnsupportedBackbone, match=f"the {layout} layout cannot be exported"):
            processors.export(predictor, tmp_path / "onnx")
        assert not list(tmp_path.iterdir())
        return
    processors.export(predictor, tmp_path / "onnx")
    wanted, given = (
        flat(each(RECORDS[0])["answers"]) for each in (predictor, Predictor.from_pretrained(tmp_path / "onnx"))
    )
    assert given == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("max_options", [None, 2])
def test_a_packs_budget_counts_what_the_collator_gives(layout, backbone, max_options, monkeypatch):
    monkeypatch.setattr(packing, "_ARRANGED_TOKENS", 1000)
    processor = JevProcessor.from_backbone(backbone, option_layout=layout)
    rows = encode(processor, [*ASKED, *RECORDS])
    alone = [JevCollator(processor)([row])["input_ids"].shape[1] for row in rows]
    assert packing.shown_lengths(rows.with_format("arrow")[:], processor).tolist() == alone
    budget = 2 * max(alone)
    collator = JevCollator(processor, True, max_options=max_options)
    packs = processors.pack(rows, processor, budget, max_options)
    for epoch in range(3):
        collator.set_epoch(epoch)
        assert 0.8 * budget < max(collator([row])["input_ids"].shape[1] for row in packs) <= budget


def test_a_predictor_keeps_to_its_budget(language_model):
    model, processor = start(language_model, "letters")
    widths = []
    model.register_forward_pre_hook(lambda _, __, batch: widths.append(batch["input_ids"].shape[1]), with_kwargs=True)
    Predictor(model, processor, 1024)(RECORDS[:-1])
    assert 800 < max(widths) <= 1024
