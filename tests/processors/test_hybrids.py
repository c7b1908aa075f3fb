"""A state that is read once gives each question the answer and the gradient that it gets alone."""

import copy

import pytest
import torch

from processors import JevCollator, add_lora, traits
from processors.attention import per_question, recurrent

from ..support.oracle import asked_alone, assert_close, build, encode, gradients
from ..support.records import make_records, noul

QUESTIONS = {f"q{n}": {"type": "noul", "instructions": "is it late " * (1 + n % 3), "label": True} for n in range(4)}
RECORDS = [{"state": "my parcel is late " * size, "questions": QUESTIONS} for size in (20, 14, 3)] + [noul("alone")]


def tokens_read(model, batch):
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape)):
        return model(**batch), shapes


@pytest.mark.parametrize("how", ["plain", "lora", "checkpointing", "chunks"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "lfm2"])
def test_shared_equals_asked_alone(name, how, monkeypatch):
    model, processor = build(name)
    if how == "lora":
        for parameter in add_lora(model, processor, 2).parameters():
            parameter.data += parameter.requires_grad * torch.randn_like(parameter) / 20
    plain, batch = copy.deepcopy(model.backbone), JevCollator(processor)(list(encode(processor, RECORDS)))
    if how in ("checkpointing", "chunks"):
        model.gradient_checkpointing_enable()
    for module in (per_question, recurrent) * (how == "chunks"):
        monkeypatch.setattr(module, "CHUNK_TOKENS", 250)
    output, shapes = tokens_read(model.train(), batch)
    assert sum(shape.numel() for shape in shapes) < 1.6 * sum(map(len, encode(processor, RECORDS)["input_ids"]))
    head = model.head.modules_to_save["default"] if how == "lora" else model.head
    logits, loss = asked_alone(plain, head, processor, RECORDS)
    assert_close(output.logits[batch["option_index"] >= 0], logits)
    assert_close(gradients(output.loss, model.backbone, head), gradients(loss, plain, head))


def saved_bytes(model, batch):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(**batch)
    return sum(sizes.values()) * output.loss.requires_grad


def test_memory_stays_bounded_with_many_questions():
    model, processor = build("qwen3_5_text", max_len=1 << 14)

    def batch(count):
        record = {"state": "my parcel is late " * 20, "questions": {str(n): QUESTIONS["q0"] for n in range(count)}}
        return JevCollator(processor)(list(encode(processor, [record])))

    some, many = (saved_bytes(model.train(), batch(count)) for count in (60, 300))
    assert 0 < many < some and max(shape[0] for shape in tokens_read(model, batch(300))[1]) < 100
    model.gradient_checkpointing_enable()
    assert saved_bytes(model, batch(60)) < some / 3


def test_a_short_state_stays_on_rows():
    model, processor = build("lfm2")
    batch = JevCollator(processor)(list(encode(processor, make_records(1, state_words=(2, 3)))))
    cached = []
    model.backbone.register_forward_pre_hook(lambda _, __, given: cached.append(given["use_cache"]), with_kwargs=True)
    model(**batch)
    assert cached and not any(cached)


def test_the_probe_refuses_mamba_layers_by_itself(monkeypatch):
    monkeypatch.setattr(traits, "is_hybrid", lambda _: True)
    verdict = build("jamba")[0].verdict
    assert verdict.path.name == "rows" and any(reason.startswith("shared") for reason in verdict.rejected)
