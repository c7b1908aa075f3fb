"""The library under the stock Trainer."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, add_lora, compute_metrics, pack

from ..support.oracle import asked_alone, assert_close, build, encode, gradients, logits_of
from ..support.records import make_records, noul
from ..support.zoo import save_backbone

RECORDS = make_records(16)
QUESTIONS = sum(len(record["questions"]) for record in RECORDS)


def trainer_for(model, processor, folder, collator=None, rows=None, **arguments):
    collator, rows = collator or JevCollator(processor), rows or encode(processor, RECORDS)
    arguments = TrainingArguments(
        folder, **{"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, **arguments}
    )
    parts = {
        "train_dataset": rows,
        "eval_dataset": rows,
        "compute_metrics": compute_metrics,
        "processing_class": processor,
    }
    return Trainer(model, arguments, data_collator=collator, callbacks=[collator], **parts)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(("size", "steps"), [(16, 1), (4, 4), (1, 16)])
def test_accumulation_over_uneven_batches_equals_one_big_batch(size, steps, tmp_path):
    model, processor = build()
    start, wanted = weights(model), gradients(asked_alone(model.backbone, model.head, processor, RECORDS)[1], model)
    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    trainer_for(
        model, processor, tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=steps, **step
    ).train()
    assert_close(start - weights(model), wanted, 1e-5)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_batch_with_no_label_has_no_loss_and_no_nan(name):
    model, processor = build(name)
    loss = model(**JevCollator(processor)(list(encode(processor, [noul(label=None)])))).loss
    assert (loss.item(), gradients(loss, model).abs().sum().item()) == (0, 0)


@pytest.mark.parametrize(("size", "packed"), [(1, False), (5, False), (2, True)])
def test_metrics_count_each_question_once_and_ignore_training_settings(size, packed, tmp_path):
    model, processor = build(max_len=80)
    rows = encode(processor, [*RECORDS, noul(label=None, teacher=0.5)])
    assert len(rows) > len(RECORDS) + 1
    collator = JevCollator(processor, shuffle_options=True, teacher_mix=0.2, max_options=2)
    found = trainer_for(
        model,
        processor,
        tmp_path,
        collator,
        pack(rows, processor, 200) if packed else rows,
        per_device_eval_batch_size=size,
    ).evaluate()
    assert found["eval_questions"] == QUESTIONS
    assert found["eval_nll"] == pytest.approx(
        asked_alone(model.backbone, model.head, processor, RECORDS)[1].item(), abs=1e-5
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_options_change_each_epoch_but_not_in_evaluation(workers, tmp_path):
    model, processor = build()
    seen = {True: [], False: []}
    model.register_forward_pre_hook(
        lambda module, _, batch: seen[module.training].append(str(batch["input_ids"].tolist())), with_kwargs=True
    )
    rows, loader = (
        pack(encode(processor, RECORDS[:6]), processor, 9999),
        {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers)},
    )
    trainer_for(
        model,
        processor,
        tmp_path,
        JevCollator(processor, True),
        rows,
        num_train_epochs=3,
        eval_strategy="steps",
        eval_steps=1,
        **loader,
    ).train()
    assert len(set(seen[True])) == 3
    assert set(seen[False]) == {str([rows[0]["input_ids"]])} - set(seen[True])


def test_a_resume_is_bit_exact(tmp_path):
    model, processor = build("bert")
    resumed, options = (
        copy.deepcopy(model),
        {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2},
    )
    settings = {"shuffle_options": True, "teacher_mix": 0.5, "max_options": 3}
    trainer_for(
        model,
        processor,
        tmp_path,
        JevCollator(processor, **settings),
        save_strategy="steps",
        save_steps=6,
        eval_strategy="steps",
        eval_steps=5,
        **options,
    ).train()
    trainer_for(
        resumed, processor, tmp_path, JevCollator(processor, **settings), eval_strategy="steps", eval_steps=5, **options
    ).train(str(tmp_path / "checkpoint-6"))
    assert torch.equal(weights(model), weights(resumed))


def test_mixed_precision_keeps_fp32_weights_and_logits(tmp_path):
    model, processor = build()
    before, kinds = weights(model), []
    model.backbone.layers[0].mlp.register_forward_hook(lambda _, __, output: kinds.append(output.dtype))
    model.head.register_forward_hook(lambda _, __, output: kinds.append(output.logits.dtype))
    trainer_for(model, processor, tmp_path, bf16=True, max_steps=1).train()
    assert kinds == [torch.bfloat16, torch.float32]
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert 0 < (weights(model) - before).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "gemma3_text", "mamba"])
def test_an_adapter_trains_head_and_markers_reloads_and_merges(name, tmp_path):
    processor = JevProcessor.from_backbone(save_backbone(name, tmp_path / "base", vocab_size=692))
    model = add_lora(PackedDecisionModel.from_backbone(tmp_path / "base", processor), processor, 2)
    before = {key: value.clone() for key, value in model.named_parameters()}
    trainer = trainer_for(model, processor, tmp_path / "out", learning_rate=1e-2, max_steps=2)
    trainer.train()
    trainer.save_model()
    moved = [key for key, value in model.named_parameters() if not torch.equal(value, before[key])]
    assert {next(part for part in ("lora_", "head", "trainable_tokens") if part in key) for key in moved} == {
        "lora_",
        "head",
        "trainable_tokens",
    }
    assert max(len(tensor) for tensor in load_file(tmp_path / "out" / "adapter_model.safetensors").values()) < 600
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tmp_path / "base"
    )
    wanted, loaded = logits_of(model.eval(), processor, RECORDS[:4]), Predictor.from_pretrained(tmp_path / "out")
    loaded.save_pretrained(tmp_path / "merged")
    for each in (loaded, Predictor.from_pretrained(tmp_path / "merged")):
        assert_close(logits_of(each.model, each.processor, RECORDS[:4]), wanted)
    assert Predictor(model, processor)(noul())["answers"]["q"]["noul"] == pytest.approx(
        loaded(noul())["answers"]["q"]["noul"], abs=1e-4
    )


def test_a_copy_of_an_adapter_saves_its_own_weights(tmp_path):
    model, processor = build()
    other = copy.deepcopy(add_lora(model, processor, 2))
    torch.nn.utils.vector_to_parameters(torch.full_like(weights(other), 7), other.parameters())
    other.save_pretrained(tmp_path)
    assert all((tensor == 7).all() for tensor in load_file(tmp_path / "adapter_model.safetensors").values())


def test_training_on_no_label_is_not_quiet():
    model, processor = build()
    batch = JevCollator(processor)(list(encode(processor, [noul(label=None)])))
    with pytest.warns(UserWarning, match="nothing is learnt"):
        assert model.train()(**batch).loss == 0
