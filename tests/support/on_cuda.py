"""Tests of what only a real GPU has: its kernels and its 16-bit arithmetic. `scripts/test-gpu` runs them."""

import copy

import pytest
import torch

import processors
from processors import JevCollator, Predictor

from ..processors.test_contract import ASKED, RECORDS, backbone, backbones, layout, start  # noqa: F401
from .classifiers import save_classifier
from .on_device import long_records, moved, one_pack
from .oracle import asked_alone, assert_close, build, encode, gradients, option_logits
from .records import flat, make_records
from .zoo import WINDOW, ZOO

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
QUICK = {"max_steps": 12, "learning_rate": 3e-3, "save_steps": 6, "token_budget": 2048}
VARIATIONS = {
    "defaults": {},
    "fp16": {"fp16": True},
    "checkpointing": {"gradient_checkpointing": True, "dropout": 0.1},
    "lora": {"lora_rank": 2, "dtype": "bfloat16"},
}


def agreement(found, wanted):
    return torch.cosine_similarity(found.cpu().float(), wanted, 0).item()


@pytest.mark.parametrize("name", ZOO)
def test_an_architecture_gives_what_the_cpu_gives_each_question_alone(name):
    records = make_records(3, seed=3, state_words=(WINDOW + 2, WINDOW + 6), most_questions=3)
    model, processor = build(name)
    plain = copy.deepcopy(model.backbone)
    if name != "falcon/alibi":
        plain.config._attn_implementation = "eager"
    logits, loss = asked_alone(plain, model.head, processor, records)
    wanted = gradients(loss, plain, model.head)
    batch = moved(JevCollator(processor)(list(encode(processor, records))))
    model.cuda()
    assert model.verdict.path.name == ZOO[name][1], model.verdict
    assert_close(option_logits(model, batch).cpu(), logits)
    assert_close(gradients(model(**batch).loss, model.backbone, model.head).cpu(), wanted)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch).loss
    assert agreement(gradients(loss, model.backbone, model.head), wanted) > 0.9


def assert_autocast_agrees(model, processor, dtype):
    batch = one_pack(processor, [*ASKED, *long_records(3)])
    wanted = gradients(model(**batch).loss, model)
    with torch.autocast("cuda", dtype):
        output = model.cuda()(**moved(batch))
    assert output.logits.dtype == torch.float32
    assert agreement(gradients(output.loss, model), wanted) > 0.98


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_method_has_nearly_the_same_gradients_in_16_bits(layout, backbone, dtype):  # noqa: F811
    assert_autocast_agrees(*start(backbone, layout), dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["entailment", "entailment-tree"])
def test_deberta_has_nearly_the_same_gradients_in_16_bits(name, dtype, tmp_path):
    assert_autocast_agrees(*start(save_classifier("deberta-v2", tmp_path), name), dtype)


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_run_learns_and_its_model_answers_the_same_on_a_cpu(layout, backbone, variation, tmp_path):  # noqa: F811
    data = {"train": RECORDS[:8], "validation": RECORDS[16:]}
    run = processors.train(data, backbone, tmp_path, option_layout=layout, **QUICK, **VARIATIONS[variation])
    assert run.predictor.model.device.type == "cuda"
    assert run.record["steps"] == QUICK["max_steps"] and None not in run.record["losses"]
    on_gpu, on_cpu = (Predictor.from_pretrained(tmp_path, device, dtype=torch.float32) for device in ("cuda", "cpu"))
    assert flat(on_gpu(ASKED)) == pytest.approx(flat(on_cpu(ASKED)), abs=1e-3)
    untrained = Predictor(*start(backbone, layout)).with_debias(False)
    before, after = (processors.evaluate(model, data["train"], resamples=0).nll for model in (untrained, on_gpu))
    assert after < before


def test_a_run_resumes_to_nearly_the_same_weights(layout, backbone, tmp_path):  # noqa: F811
    settings = {**QUICK, "option_layout": layout, "dropout": 0.1, "optim": "sgd", "bf16": False}
    whole = processors.train(RECORDS, backbone, tmp_path / "whole", **settings)
    checkpoint = f"{whole.output_dir}/checkpoint-6"
    resumed = processors.train(RECORDS, backbone, tmp_path / "resumed", resume_from_checkpoint=checkpoint, **settings)
    weights = [run.predictor.model.state_dict() for run in (resumed, whole)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
