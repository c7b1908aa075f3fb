"""On every architecture, a packed question gets the answer and the gradient that it gets alone."""

import copy
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, LlamaConfig, LlamaModel

from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone, pack

from ..support.oracle import asked_alone, assert_close, build, encode, gradients, logits_of, option_logits
from ..support.records import ROOT, make_records, noul
from ..support.zoo import WINDOW, ZOO, make_backbone, make_tokenizer, save_backbone

RECORDS = make_records(3, seed=3, state_words=(WINDOW + 2, WINDOW + 6), most_questions=3)


def check(model, plain, processor, records=RECORDS):
    rows = list(pack(encode(processor, records), processor, 200))
    assert 1 < len(rows) < len(records), "the batch should have both packing and padding"
    batch = JevCollator(processor)(rows)
    output = model(**batch)
    alone = [sequence["input_ids"] for sequence in encode(processor, records)]
    packed = [np.array(row["input_ids"]) for row in rows]
    members = [part for ids in packed for part in np.split(ids, np.flatnonzero(ids == processor.bos_token_id)[1:])]
    in_packed_order = [records[alone.index(ids.tolist())] for ids in members]
    logits, loss = asked_alone(plain, model.head, processor, in_packed_order)
    assert_close(output.logits[batch["option_index"] >= 0], logits)
    assert_close(output.loss, loss)
    assert_close(gradients(output.loss, model.backbone, model.head), gradients(loss, plain, model.head))


@pytest.mark.parametrize("attention", ["eager", None])
@pytest.mark.parametrize("name", ZOO)
def test_packed_equals_asked_alone(name, attention):
    model, processor = build(name, attention)
    expected = ZOO[name][1]
    assert model.verdict.path.name == ("mask" if attention and expected == "tiles" else expected), model.verdict
    plain = copy.deepcopy(model.backbone)
    plain.config._attn_implementation = "eager" if name != "falcon/alibi" else plain.config._attn_implementation
    check(model, plain, processor)
    isolated = JevProcessor(make_tokenizer(), option_layout="isolated", two_way=processor.two_way)
    if expected in ("rows", "shared"):
        with pytest.raises(UnsupportedBackbone, match="cannot isolate options"):
            logits_of(model, isolated, RECORDS)
    else:
        check(model, plain, isolated)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gemma4_text", "qwen3_5_text", "roberta", "modernbert", "mpnet"])
def test_a_saved_model_gives_the_same_answers(name, tmp_path):
    processor = JevProcessor.from_backbone(save_backbone(name, tmp_path / "backbone"))
    model = PackedDecisionModel.from_backbone(tmp_path / "backbone", processor)
    Predictor(model, processor).save_pretrained(tmp_path / "model")
    loaded = AutoModel.from_pretrained(tmp_path / "model")
    assert loaded.verdict.path == model.verdict.path
    assert_close(
        logits_of(loaded, JevProcessor.from_pretrained(tmp_path / "model"), RECORDS),
        logits_of(model, processor, RECORDS),
        1e-6,
    )


@pytest.mark.parametrize(
    ("name", "limit", "layout"),
    [
        ("gpt2", 96, "sequential"),
        ("roberta", 96, "isolated"),
        ("phi3/longrope", 96, "sequential"),
        ("llama/dynamic-rope", 96, "sequential"),
    ],
)
def test_positions_stay_under_the_limit(name, limit, layout, tmp_path):
    processor = JevProcessor.from_backbone(save_backbone(name, tmp_path))
    assert (processor.settings.max_positions, processor.option_layout) == (limit, layout)
    model, long = PackedDecisionModel.from_backbone(tmp_path, processor), [noul("late " * 200)]
    with pytest.warns(UserWarning, match="texts cut: 1"):
        assert logits_of(model, processor, long).isfinite().all()
    with pytest.raises(ValueError, match=f"{limit} positions"):
        logits_of(model, JevProcessor(make_tokenizer()), long)


class Leaky(LlamaModel):
    """Looks like a Llama in every way that a config can tell."""

    along = 1

    def forward(self, input_ids=None, **kwargs):
        embedded = self.embed_tokens(input_ids)
        return super().forward(inputs_embeds=embedded + 0.01 * embedded.cumsum(self.along), **kwargs)


def test_the_probe_catches_a_leak_along_the_row():
    processor = JevProcessor(make_tokenizer())
    model = PackedDecisionModel.from_backbone(Leaky(LlamaConfig(**ZOO["llama"][0])), processor)
    assert model.verdict.path.name == "rows"
    assert all("leak" in reason for reason in model.verdict.rejected)
    check(model, model.backbone, processor)


def test_a_backbone_that_leaks_on_every_path_is_refused():
    backbone = Leaky(LlamaConfig(**ZOO["llama"][0]))
    backbone.along = 0
    with pytest.raises(UnsupportedBackbone, match="cannot keep questions apart"):
        PackedDecisionModel.from_backbone(backbone, JevProcessor(make_tokenizer()))


def test_refusals(backbone):
    processor = JevProcessor(make_tokenizer())
    with pytest.raises(UnsupportedBackbone, match="flash"):
        PackedDecisionModel.from_backbone(backbone, processor, attn_implementation="flash_attention_2")
    t5 = AutoModel.from_config(AutoConfig.for_model("t5", d_model=8, d_ff=8, d_kv=2, num_layers=1, vocab_size=9))
    with pytest.raises(UnsupportedBackbone, match="encoder-decoder"):
        PackedDecisionModel.from_backbone(t5, processor)


def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    }
    config = AutoConfig.for_model(
        "gemma3", text_config=ZOO["gemma3_text"][0], vision_config=vision, mm_tokens_per_image=4
    )
    AutoModel.from_config(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    processor = JevProcessor.from_backbone(tmp_path)
    model = PackedDecisionModel.from_backbone(tmp_path, processor)
    assert model.backbone.config.model_type == "gemma3_text"
    check(model, model.backbone, processor)
    model.save_pretrained(tmp_path / "out")
    assert_close(
        logits_of(AutoModel.from_pretrained(tmp_path / "out"), processor, RECORDS), logits_of(model, processor, RECORDS)
    )


def test_sixteen_bit_weights_are_probed_in_fp32_and_keep_an_fp32_head(backbone, tmp_path):
    processor = JevProcessor.from_backbone(backbone)
    model = PackedDecisionModel.from_backbone(backbone, processor, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    for each in (model, PackedDecisionModel.from_pretrained(tmp_path)):
        assert (each.backbone.dtype, each.head.key.weight.dtype) == (torch.bfloat16, torch.float32)
        assert each.verdict.path.name == "tiles"
        assert option_logits(each, JevCollator(processor)(list(encode(processor, RECORDS)))).dtype == torch.float32


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_only_a_decoders_markers_start_near_its_punctuation(name):
    processor = JevProcessor(make_tokenizer())
    weight = PackedDecisionModel.from_backbone(make_backbone(name), processor).get_input_embeddings().weight
    markers, punctuation = weight[list(processor.markers)], weight[processor.plain(list("\n\n\n,:"))[0].tolist()]
    assert (torch.cosine_similarity(markers, punctuation) > 0.9).tolist() == [name == "llama"] * 5
    assert len(markers.unique(dim=0)) == 5


def test_a_sixteen_bit_checkpoint_trains_in_fp32_by_default(tmp_path):
    make_backbone("llama").bfloat16().save_pretrained(tmp_path)
    assert PackedDecisionModel.from_backbone(tmp_path, JevProcessor(make_tokenizer())).backbone.dtype == torch.float32


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaModel

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaModel):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_on_request(tmp_path):
    folder = tmp_path / "remote"
    save_backbone("llama", folder)
    (folder / "own.py").write_text(REMOTE_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **own}))
    with pytest.raises(ValueError, match="trust_remote_code"):
        JevProcessor.from_backbone(folder)
    processor = JevProcessor.from_backbone(folder, trust_remote_code=True)
    model = PackedDecisionModel.from_backbone(folder, processor, trust_remote_code=True)
    Predictor(model, processor).save_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match="trust_remote_code"):
        Predictor.from_pretrained(tmp_path / "out")
    loaded = Predictor.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert_close(logits_of(loaded.model, processor, RECORDS), logits_of(model, processor, RECORDS))


def test_check_backbone(cli, tmp_path):
    found = cli("check-backbone", save_backbone("lfm2", tmp_path), "--json").json
    assert found["path"] == "shared"
    assert max(found["error"], found["leak"]) < 1e-5
    assert "conv" in cli("check-backbone", tmp_path).out


def test_the_support_table_is_current():
    table = (ROOT / "docs" / "backbones.md").read_text()
    rows = {line.split("`")[1]: line for line in table.splitlines() if line.startswith("| `")}
    assert [name for name, (_, path) in ZOO.items() if f" `{name}`" not in rows[path]] == []


@pytest.mark.parametrize(("name", "attention"), [("llama", None), ("bert", "eager"), ("lfm2", None), ("opt", None)])
def test_hidden_states_are_the_backbones_own(name, attention):
    model, processor = build(name, attention)
    batch = JevCollator(processor)(list(encode(processor, [noul("my parcel")])))
    assert model(**batch).hidden_states is None
    found = model(**batch, output_hidden_states=True).hidden_states
    state = int((batch["input_ids"][0] == processor.markers.question).int().argmax())
    seen = batch["input_ids"][:, :state] if processor.two_way else batch["input_ids"]
    wanted = model.backbone(input_ids=seen, output_hidden_states=True).hidden_states
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours[:, : seen.shape[1]], theirs)
