"""Tests on the GPU if `JEV_TEST_GPU` names one, and otherwise on the pretend GPU.

Importing that changes the process, so `test_devices.py` runs this file in one of its own.
"""

import os
import re
from functools import partial

import pytest
import torch
from accelerate import dispatch_model
from transformers import Trainer, TrainingArguments
from transformers.integrations import accelerate as dispatching

import processors
from processors import JevCollator, PackedDecisionModel, Predictor
from processors.attention import per_question, recurrent
from processors.methods.entailment import readout
from processors.methods.passages import readout as passages

from ..processors.test_contract import ASKED, RECORDS, backbone, backbones, layout, start  # noqa: F401
from .classifiers import save_classifier
from .oracle import assert_close, build, encode, gradients, option_logits
from .records import flat, make_records
from .sentences import save_encoder

if torch.cuda.is_available():
    DEVICE = torch.device("cuda", 0)
else:
    from .pretend_gpu import DEVICE, counting

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")


def moved(batch):
    return {name: values.to(DEVICE) for name, values in batch.items()}


def one_pack(processor, records):
    return JevCollator(processor)(list(processors.pack(encode(processor, records), processor, 1 << 20)))


def long_records(count):
    """Records of one shape, whose states have from 96 to 160 tokens."""
    return [{**RECORDS[0], "state": "a" + " a" * (96 + 37 * number % 64) + f" {number}"} for number in range(count)]


def test_a_method_gives_the_cpus_answers_and_gradients(layout, backbone):  # noqa: F811
    model, processor = start(backbone, layout)
    batch = one_pack(processor, [*ASKED, *long_records(3)])
    wanted = (
        option_logits(model, batch).detach(),
        gradients(model(**batch).loss, model),
        Predictor(model, processor)(ASKED),
    )
    verdict = model.verdict
    model.to(DEVICE)
    assert model.verdict is not verdict and model.verdict.path == verdict.path
    assert_close(option_logits(model, moved(batch)).cpu(), wanted[0])
    assert_close(gradients(model(**moved(batch)).loss, model).cpu(), wanted[1])
    assert flat(Predictor(model, processor)(ASKED)) == pytest.approx(flat(wanted[2]), abs=1e-4)


def test_a_method_trains_saves_and_loads(layout, backbone, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setitem(os.environ, "ACCELERATE_TORCH_DEVICE", DEVICE.type)
    model, processor = start(backbone, layout)
    rows = encode(processor, RECORDS[:8])
    arguments = TrainingArguments(tmp_path, learning_rate=3e-3, max_steps=3, save_strategy="no", optim="adamw_torch")
    adapted = processors.add_lora(model, processor, 2)
    trainer = Trainer(adapted, arguments, JevCollator(processor), rows, rows, processor)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert model.device == DEVICE and trainer.evaluate()["eval_loss"] < before
    trainer.save_model()
    wanted = flat([response["answers"] for response in processor.decode(trainer.predict(rows), RECORDS[:8])])
    loaded = Predictor.from_pretrained(tmp_path, DEVICE.type)
    assert flat([response["answers"] for response in loaded(RECORDS[:8])]) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only the pretend device counts its calls")
def test_a_steps_launches_hardly_grow_with_its_records(layout, backbone):  # noqa: F811
    if layout == "entailment":
        pytest.skip("pairs go through the model's own forward pass, in chunks of bounded size")
    model, processor = start(backbone, layout)
    model.to(DEVICE).train()
    calls = []
    for count in (4, 4, 64):  # the first step also looks for a label
        batch = moved(one_pack(processor, long_records(count)))
        with counting() as counts:
            model(**batch).loss.backward()
        calls.append(counts.operators.total())
    assert counts.syncs.total() <= 2 and calls[2] <= 1.5 * calls[1]


def test_debertas_tree_gives_the_cpus_answers_and_gradients(tmp_path):
    model, processor = start(save_classifier("deberta-v2", tmp_path), "entailment-tree")
    batch = one_pack(processor, RECORDS[:8])
    wanted = gradients(model(**batch).loss, model)
    assert_close(gradients(model.to(DEVICE)(**moved(batch)).loss, model).cpu(), wanted)


@pytest.mark.parametrize("case", ["passages", "entailment", "qwen3_5_text", "jamba"])
def test_recomputed_parts_have_the_same_dropout(case, classifier, tmp_path, monkeypatch):
    """With the same seed, a step that keeps its activations is the oracle of one that computes them again."""
    if case in ("passages", "entailment"):
        folder = classifier if case == "entailment" else save_encoder("bert", tmp_path, max_position_embeddings=200)
        model, processor = start(folder, case)
    else:
        model, processor = build(case)
    for module in model.modules():
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.3
    monkeypatch.setattr(recurrent, "call_cost", lambda device: 0)
    for module, name in [(passages, "_KEPT_TOKENS"), (readout, "CHUNK_TOKENS"), (recurrent, "CHUNK_TOKENS")]:
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(per_question, "CHUNK_TOKENS", 300)
    batch = moved(one_pack(processor, make_records(4, state_words=(30, 40))))
    model.to(DEVICE).train()
    found = []
    for keeps in (False, True):
        for module in (passages, readout, recurrent, per_question) if keeps else ():
            monkeypatch.setattr(module, "checkpoint", lambda run, *inputs, **_: run(*inputs))
        torch.manual_seed(0)
        found.append(gradients(model(**batch).loss, model).cpu())
    assert_close(*found)


def spread_over(model):
    """A `device_map` that has the second layer and all behind it on the CPU."""
    names = [name for name, _ in model.named_modules() if re.search(r"(layers?\.\d|\bembeddings)$", name)]
    leaves = [name for name, module in model.named_modules() if not list(module.children())]
    names += [name for name in leaves if not name.startswith(tuple(names))]
    return {name: "cpu" if re.search(r"\.1$|norm$|pooler|classifier", name) else DEVICE for name in names}


def test_a_backbone_may_be_spread_over_two_devices(layout, backbone, monkeypatch, tmp_path):  # noqa: F811
    # The CPU then computes its layers as a second GPU would, where it would otherwise only store them.
    monkeypatch.setattr(dispatching, "dispatch_model", partial(dispatch_model, main_device="cpu"))
    model, processor = start(backbone, layout)
    batch = one_pack(processor, ASKED)
    wanted = option_logits(model, batch).detach(), Predictor(model, processor)(ASKED)
    spread = PackedDecisionModel.from_backbone(backbone, processor, device_map=spread_over(model.backbone))
    assert spread.verdict.path == model.verdict.path
    assert {parameter.device.type for parameter in spread.parameters()} == {"cpu", DEVICE.type}
    spread.load_state_dict(model.state_dict())
    batch = {name: values.to(spread.device) for name, values in batch.items()}
    assert_close(option_logits(spread, batch).cpu(), wanted[0])
    assert flat(Predictor(spread, processor)(ASKED)) == pytest.approx(flat(wanted[1]), abs=1e-4)
    found = gradients(spread(**batch).loss, spread.get_input_embeddings()).cpu()
    assert_close(found, gradients(model(**one_pack(processor, ASKED)).loss, model.get_input_embeddings()))

    Predictor(model, processor).save_pretrained(tmp_path)
    places = spread_over(model.backbone)
    if not model.head.saves_plain:
        places = {f"backbone.{name}": device for name, device in places.items()} | {"head": "cpu"}
    loaded = Predictor.from_pretrained(tmp_path, device_map=places)
    assert_close(option_logits(loaded.model, batch).cpu(), wanted[0])
    assert {parameter.device.type for parameter in loaded.model.parameters()} == {"cpu", DEVICE.type}
