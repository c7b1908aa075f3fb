"""Every way of running the rule agrees with the dense mask, and packing changes nothing."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import jev_dataset
from processors import JevCollator, JevProcessor, PackedDecisionModel, pack
from processors.attention import masks, tiles
from processors.attention import per_question as rows
from processors.attention.masks import additive, dense_mask, structure_of
from processors.modeling.readout import Batch
from processors.packing import fill_bins, fitting_budget, fullness

from ..support.oracle import assert_close, build, encode, gradients, logits_of, option_logits
from ..support.records import TICKET, make_records
from ..support.zoo import make_backbone, make_tokenizer

RECORDS = make_records(9) + make_records(3, seed=1, state_words=(200, 330), most_questions=9) + make_records(4, seed=2)


def packed_structure(layout, two_way):
    processor = JevProcessor(make_tokenizer(), option_layout=layout)
    batch = JevCollator(processor)(list(pack(encode(processor, RECORDS), processor, 1100)))
    return structure_of(
        *(batch[name] for name in ("part_start", "last_viewer", "decide_index", "position_ids")), two_way
    )


@pytest.mark.parametrize("reach", [None, 20, 300])
@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("layout", ["sequential", "isolated"])
def test_tiles_and_blocks_equal_the_dense_mask(layout, two_way, reach):
    structure = packed_structure(layout, two_way)
    count, length = structure.position.shape
    torch.manual_seed(0)
    inputs = [torch.randn(count, heads, length, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask, plan = dense_mask(structure, reach), tiles.make_plans(structure, two_way, [reach], torch.float32)[reach]
    wanted, found = (
        scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(1, 2),
        tiles.attend(*inputs, plan),
    )
    assert_close(found, wanted, 1e-5)
    direction = torch.randn_like(wanted)
    for ours, theirs in zip(*(torch.autograd.grad(output, inputs, direction) for output in (found, wanted))):
        assert_close(ours, theirs)
    assert sum(group.count * group.queries * group.keys for group in plan.groups) < 0.45 * mask.numel()

    blocks = masks.block_mask(structure, reach)
    index = torch.arange(length)
    listed = [
        torch.zeros_like(columns)
        .scatter(-1, columns.long(), (torch.arange(columns.shape[-1]) < counts[..., None]).int())
        .bool()[..., index[:, None] // masks.BLOCK, index // masks.BLOCK]
        for counts, columns in (
            (blocks.kv_num_blocks, blocks.kv_indices),
            (blocks.full_kv_num_blocks, blocks.full_kv_indices),
        )
    ]
    by_rule = blocks.mask_mod(torch.arange(count).view(-1, 1, 1, 1), None, index[:, None], index)
    assert torch.equal(listed[0] & by_rule | listed[1], mask)
    assert not (listed[0] | listed[1]).all()


def test_a_long_state_needs_memory_in_proportion():
    def cells(words):
        processor = JevProcessor(make_tokenizer(), 10**6, 10**6)
        batch = JevCollator(processor)(list(encode(processor, [{**TICKET, "state": "late " * words}])))
        structure = structure_of(
            *(batch[name] for name in ("part_start", "last_viewer", "decide_index", "position_ids")), False
        )
        plans = list(tiles.make_plans(structure, False, (None, 100), torch.float32).values())
        return sum(
            len(plan.keys) + sum(group.mask.numel() for group in plan.groups if group.mask is not None)
            for plan in plans
        )

    assert cells(8000) < 4.4 * cells(2000)


def test_rows_in_chunks_equal_rows_at_once(monkeypatch):
    model, processor = build("lfm2")
    batch = JevCollator(processor)(list(encode(processor, RECORDS[:5])))
    wanted = gradients(model.train()(**batch).loss, model)
    monkeypatch.setattr(rows, "CHUNK_TOKENS", 90)
    assert_close(gradients(model(**batch).loss, model), wanted)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "lfm2"])
def test_a_given_mask_may_be_boolean_additive_or_ones_and_zeros(name, attention):
    model, processor = build(name, attention)
    batch = JevCollator(processor, return_mask=True)(list(encode(processor, RECORDS[:4])))
    mask = batch.pop("attention_mask")
    for form in (mask, additive(mask, torch.float32), torch.where(mask, 0, -torch.inf), mask.float(), mask.int()):
        assert_close(option_logits(model, {**batch, "attention_mask": form}), option_logits(model, batch))
    with pytest.raises(ValueError, match="weighs its keys"):
        model(**batch, attention_mask=mask * 0.5)
    own = {**batch, "attention_mask": torch.ones_like(mask)}
    if name == "lfm2":
        with pytest.raises(ValueError, match="mask of your own"):
            model(**own)
    else:
        assert (option_logits(model, own) - option_logits(model, batch)).abs().max() > 1e-2


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_changing_one_question_moves_no_other(name):
    model, processor = build(name, layout="isolated", max_state=40)
    asked = {**TICKET, "state": "my parcel"}
    changed = {
        **asked,
        "questions": {
            **asked["questions"],
            "team": {**TICKET["questions"]["team"], "instructions": "Who is late now?"},
        },
    }
    before, after = (logits_of(model, processor, [record]) for record in (asked, changed))
    assert_close(after[3:], before[3:], 1e-5)
    assert (after[:3] - before[:3]).abs().max() > 1e-2


@pytest.mark.parametrize(("name", "layout"), [("llama", "isolated"), ("bert", "isolated"), ("llama", "sequential")])
def test_only_isolated_options_are_blind_to_their_order(name, layout):
    model, processor = build(name, layout=layout)
    row, found = list(pack(encode(processor, RECORDS[:6]), processor, 9999)), []
    for shuffle in (False, True):
        batch = JevCollator(processor, shuffle_options=shuffle)(row)
        found.append(option_logits(model, batch)[batch["option_index"][batch["option_index"] >= 0].argsort()])
    assert ((found[0] - found[1]).abs().max() < 1e-4) == (layout == "isolated")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma3_text", "gpt2", "bert"])
def test_gradient_checkpointing(name, reentrant):
    model, processor = build(name)
    batch, found = JevCollator(processor)(list(encode(processor, RECORDS[:3]))), []
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        model.train()(**batch).loss.backward()
        found.append(
            torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
        )
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert model.backbone.is_gradient_checkpointing
    assert_close(*found)


def test_an_encoders_new_markers_start_apart_and_old_ones_stay():
    processor = JevProcessor(make_tokenizer())
    model = PackedDecisionModel.from_backbone(make_backbone("bert", vocab_size=300), processor)
    markers = model.get_input_embeddings().weight[list(processor.markers)].detach().clone()
    assert torch.cosine_similarity(markers[:, None], markers, dim=-1).triu(1).max() < 0.7
    again = PackedDecisionModel.from_backbone(model.backbone, JevProcessor(processor.tokenizer))
    assert torch.equal(again.get_input_embeddings().weight[list(processor.markers)], markers)


@given(st.lists(st.integers(1, 70), max_size=60), st.integers(1, 64))
def test_bins_hold_every_row_once_within_the_budget(lengths, budget):
    bins = fill_bins(lengths, budget)
    assert sorted(index for members in bins for index in members) == list(range(len(lengths)))
    assert all(len(members) == 1 or sum(lengths[index] for index in members) <= budget for members in bins)


@pytest.mark.parametrize(("low", "high"), [(20, 900), (445, 475), (880, 900)])
def test_rows_are_at_least_98_percent_full(low, high):
    rng = random.Random(0)
    lengths = [rng.randint(low, high) for _ in range(3000)]
    assert fullness(lengths, fitting_budget(lengths[:1000], 2048)) >= 0.98


def test_packing_keeps_the_loss_stored_or_streamed():
    model, processor = build()
    encoded = encode(processor, RECORDS)
    packed = list(pack(encoded, processor, 1100))
    assert (
        list(pack(processor.encode_dataset(jev_dataset.load(RECORDS, streaming=True)), processor, 1100)["train"])
        == packed
    )
    assert_close(*(model(**JevCollator(processor)(batch)).loss for batch in (packed, list(encoded))), 1e-5)


def test_the_static_head_of_accelerators_equals_the_cpus(monkeypatch):
    model, processor = build()
    batch = JevCollator(processor)(list(encode(processor, RECORDS[:4])))
    hidden, found = torch.randn(*batch["input_ids"].shape, 32, requires_grad=True), []
    for static in (False, True):
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda static=static: static)
        logits = model.head(
            model.backbone, SimpleNamespace(hidden_states=lambda *_: [hidden]), Batch(batch, *[None] * 4)
        ).logits
        found.append(torch.cat([logits.flatten(), torch.autograd.grad(logits.square().sum(), hidden)[0].flatten()]))
    assert_close(*found)
