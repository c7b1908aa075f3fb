"""The flex path, as far as it goes without a GPU. torch's unfused attention stands in for the kernel."""

import contextlib

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from transformers.integrations import flex_attention as integration

from processors import JevCollator, pack
from processors.attention.paths import Tiles

from ..support.oracle import assert_close, build, encode, gradients, logits_of
from ..support.records import make_records

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    """It needs no C++ compiler, and has a backward pass on every device, which torch allows on GPUs alone."""
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *inputs: None)
    monkeypatch.setattr(
        integration,
        "compile_friendly_flex_attention",
        lambda *inputs, training, **options: torch_flex.flex_attention(*inputs, **options),
    )
    torch.compiler.reset()


def flex_model(name="qwen3"):
    model, processor = build(name, layout="isolated")
    collator = JevCollator(processor, pad_to_multiple_of=384)
    batches = [collator([row]) for row in pack(encode(processor, make_records(24)), processor, 384)]
    wanted = model(**batches[0])
    wanted = wanted.logits, gradients(wanted.loss, model)
    model.set_attn_implementation("flex_attention")
    assert model.verdict.path.name == "flex"
    return model, batches, wanted


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_outputs_and_gradients_equal_those_of_the_tiles(name):
    model, batches, (logits, slopes) = flex_model(name)
    found = model(**batches[0])
    assert_close(found.logits, logits)
    assert_close(gradients(found.loss, model), slopes)


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
@torch.no_grad()
def test_the_forward_pass_of_several_padded_rows(name):
    (model, processor), records = build(name, layout="isolated"), make_records(4)
    wanted = logits_of(model, processor, records)
    model.set_attn_implementation("flex_attention")
    assert model.verdict.path.name == "flex"
    assert_close(logits_of(model, processor, records), wanted)


def test_a_step_reads_no_value_on_the_host(monkeypatch):
    """Meta tensors have no values, so whatever would wait for a GPU raises."""
    model, batches, _ = flex_model()
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it knows no meta device
    batch = {name: values.to("meta") for name, values in batches[0].items()}
    model.to("meta").train()(**batch).loss.backward()
    assert model.get_input_embeddings().weight.grad.is_meta
    model._verdict = model.verdict._replace(path=Tiles(two_way=False))
    with pytest.raises(NotImplementedError, match="meta"):
        model(**batch)


def test_building_a_model_runs_no_kernel(monkeypatch):
    monkeypatch.delattr(integration, "compile_friendly_flex_attention")
    assert build("qwen3", "flex_attention")[0].backbone.config._attn_implementation == "flex_attention"


@pytest.mark.slow
def test_no_batch_of_the_same_length_compiles_again():
    (model, batches, _), graphs = flex_model(), []
    compiled = torch.compile(model.train(), backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for batch in batches[:1] * 2:  # the first call sets state in transformers that the second one notices
            compiled(**batch)
        assert any("flex_attention" in graph.code for graph in graphs)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert len({compiled(**batch).loss.item() for batch in batches}) == len(batches) > 2
