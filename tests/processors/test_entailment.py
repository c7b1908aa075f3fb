"""An NLI model or a reranker answers through its own head, in pairs or with the state read once."""

from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

import processors
from jev_dataset import JevWarning
from jev_dataset.example import example_records
from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone
from processors.methods.entailment import readout

from ..support.classifiers import NLI, save_classifier
from ..support.oracle import assert_close, encode, gradients, logits_of, option_logits

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "a refund", "shipping": None}},
    "angry": {"type": "noul", "instructions": "The customer is angry."},
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["can wait", "right now"]},
    "bare": {"type": "choice", "criteria": ["late parcel", "lost card"]},
    "asked": {"type": "noul", "instructions": "Is the parcel lost?"},
    "counted": {"type": "choice", "instructions": "Why?", "criteria": {"A": "It is late.", "B": "It is lost."}},
    "coded": {"type": "choice", "criteria": {"late_parcel": "not here", "LostCard": "gone", "other": "other"}},
    "numbered": {"type": "choice", "criteria": {"sol1": "Wait.", "sol2": "Call."}},
    "filled": {
        "type": "choice",
        "instructions": "It is a ({}) case.",
        "criteria": {"late_parcel": "delay", "fee": None},
    },
    "described": {"type": "noul", "instructions": "Late?", "criteria": {"true": "It is.", "false": "It is not."}},
}
# Each option's instructions, and what follows them in each of its hypotheses. None is a noul's "false", which is 0.
HYPOTHESES = [
    ("Which team?", " billing", " a refund"),
    ("Which team?", " shipping"),
    None,
    ("The customer is angry.", ""),
    ("How urgent?", " can wait"),
    ("How urgent?", " right now"),
    ("", "late parcel"),
    ("", "lost card"),
    None,
    ("The parcel is lost.", ""),
    ("Why?", " It is late."),
    ("Why?", " It is lost."),
    ("", "late parcel", "not here"),
    ("", "Lost Card", "gone"),
    ("", "other"),
    ("", "Wait."),
    ("", "Call."),
    ("It is a", " (late parcel) case.", " (delay) case."),
    ("It is a", " (fee) case."),
    ("Late?", " It is not."),
    ("Late?", " It is."),
]
STATES = ["You billed me twice!", "Where is my parcel? " * 12]
RECORDS = [{"state": state, "questions": QUESTIONS} for state in STATES]
TREES = ["bert", "roberta", "distilbert", "electra", "albert"]
DEBERTA_3 = {
    "position_buckets": 16,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
DEBERTA_3 |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def start(folder, layout=None):
    processor = JevProcessor.from_backbone(folder, option_layout=layout)
    return PackedDecisionModel.from_backbone(folder, processor), processor


def log_odds(logits):
    return logits[0] if len(logits) == 1 else torch.logit(logits.double().softmax(0)[1]).float()


def stock_logits(folder, classify, model=None):
    model = model or AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def logit(state, instructions, *endings):
        return torch.stack([log_odds(classify(model, tokenizer, state, instructions, end)) for end in endings]).mean()

    return torch.stack(
        [logit(state, *option) if option else torch.tensor(0.0) for state in STATES for option in HYPOTHESES]
    )


def as_pair(model, tokenizer, state, instructions, option):
    return model(**tokenizer(state, instructions + option, return_tensors="pt")).logits[0]


def as_branch(model, tokenizer, state, instructions, option):
    """Run the stock model on one option, with the branch's [CLS] moved to the front, where the head looks for it."""
    asked, offered = (tokenizer.encode(text, add_special_tokens=False) for text in (instructions, option))
    premise = tokenizer(state, "x")["input_ids"][:-2]
    ids = [0, *premise, *asked, *offered, 2]
    depth = torch.tensor([2, *[0] * len(premise), *[1] * len(asked), *[2] * (len(offered) + 1)])
    known = len(premise) + len(asked)
    positions = torch.tensor([0, *range(known), *range(known + 1, len(ids))]) + 2 * (
        model.config.model_type == "roberta"
    )
    mask = torch.where(depth[:, None] >= depth, 0.0, torch.finfo(torch.float32).min)[None, None]
    typed = {"token_type_ids": (depth > 0).long()[None]} if "token_type_ids" in tokenizer.model_input_names else {}
    return model(torch.tensor([ids]), attention_mask=mask, position_ids=positions[None], **typed).logits[0]


@pytest.mark.parametrize("name", [*TREES[:3], "modernbert", "deberta-v2", "bart", "qwen3"])
@pytest.mark.parametrize("labels", [NLI, ["LABEL_0"]], ids=["nli", "reranker"])
def test_pairs_are_the_models_own_forward_pass(name, labels, tmp_path):
    folder = save_classifier(name, tmp_path, labels)
    model, processor = start(folder)
    assert processor.option_layout == "entailment"
    wanted = stock_logits(folder, as_pair)
    assert_close(logits_of(model, processor, RECORDS), wanted)
    (pack,) = processors.pack(encode(processor, RECORDS[::-1]), processor, 1 << 20)
    assert_close(option_logits(model, JevCollator(processor)([pack])).sort()[0], wanted.sort()[0])


@pytest.mark.parametrize("name", TREES)
def test_the_tree_is_each_option_alone_behind_its_state(name, tmp_path):
    folder = save_classifier(name, tmp_path)
    assert_close(logits_of(*start(folder, "entailment-tree"), RECORDS), stock_logits(folder, as_branch))


def as_relative_branch(model, tokenizer, state, instructions, option):
    """Run the stock DeBERTa on one option. Its encoder is handed the mask, and distances from its own function."""
    asked, offered = (tokenizer.encode(text, add_special_tokens=False) for text in (instructions, option))
    premise = tokenizer(state, "x")["input_ids"][:-2]
    ids = [0, *premise, *asked, *offered, 2]
    depth = torch.tensor([2, *[0] * len(premise), *[1] * len(asked), *[2] * (len(offered) + 1)])
    known = len(premise) + len(asked)
    positions = torch.tensor([0, *range(known), *range(known + 1, len(ids))])
    distances = make_log_bucket_position(positions[:, None] - positions, 16, 256).long()

    def under_the_tree(_, inputs, keywords):
        return (inputs[0], (depth[:, None] >= depth)[None]), {**keywords, "relative_pos": distances[None]}

    with model.deberta.encoder.register_forward_pre_hook(under_the_tree, with_kwargs=True):
        return model(torch.tensor([ids]), position_ids=positions[None]).logits[0]


@pytest.mark.parametrize("piece, row, chunk", [(512, 256, 8192), (8, 256, 8192), (8, 16, 200)])
def test_debertas_tree_is_each_option_alone_however_it_is_laid_out(piece, row, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr("processors.methods.entailment.exported._LONGEST_PIECE", piece)
    monkeypatch.setattr("processors.methods.entailment.exported._ROW", row)
    monkeypatch.setattr(readout, "CHUNK_TOKENS", chunk)
    folder = save_classifier("deberta-v2", tmp_path, **DEBERTA_3)
    model, processor = start(folder, "entailment-tree")
    stock = AutoModelForSequenceClassification.from_pretrained(folder)
    wanted = stock_logits(folder, as_relative_branch, stock)
    rows = encode(processor, RECORDS)
    model.train()
    for sequences in (list(rows), list(processors.pack(rows, processor, 1 << 20))):
        logits = option_logits(model, JevCollator(processor)(sequences))
        assert_close(logits.sort()[0], wanted.sort()[0])
    assert_close(gradients(logits.sum(), model.backbone), gradients(wanted.sum(), stock))
    assert_close(logits_of(model.eval(), processor, RECORDS), wanted)


def test_debertas_tree_refuses_a_mask_that_it_cannot_follow(tmp_path):
    model, processor = start(save_classifier("deberta-v2", tmp_path), "entailment-tree")
    batch = JevCollator(processor)(list(encode(processor, RECORDS[:1])))
    length = batch["input_ids"].shape[1]
    with pytest.raises(ValueError, match="cannot follow a mask"):
        model(**{**batch, "attention_mask": torch.ones(1, 1, length, length, dtype=torch.bool)})


def test_a_tree_with_a_window_keeps_its_questions_apart(tmp_path):
    model, processor = start(save_classifier("modernbert", tmp_path), "entailment-tree")
    singles = [{"state": state, "questions": {name: QUESTIONS[name]}} for state in STATES for name in QUESTIONS]
    assert_close(logits_of(model, processor, RECORDS), logits_of(model, processor, singles))


def test_many_pairs_are_computed_again_with_the_same_gradients(tmp_path, monkeypatch):
    model, processor = start(save_classifier("bert", tmp_path))
    batch = JevCollator(processor)(list(encode(processor, example_records()["train"][:4])))
    found = []
    monkeypatch.setattr(readout, "CHUNK_TOKENS", 1)
    for run in (readout.checkpoint, lambda function, *inputs, **_: function(*inputs)):
        monkeypatch.setattr(readout, "checkpoint", spy := Mock(side_effect=run))
        torch.manual_seed(0)
        found.append(gradients(model.train()(**batch).loss, model))
        assert spy.called
    assert_close(*found)


@pytest.mark.parametrize(
    "name, layout", [("bert", "entailment-tree"), ("deberta-v2", "entailment-tree"), ("bart", "entailment")]
)
def test_train_picks_the_layout_and_saves_a_plain_classifier(name, layout, tmp_path):
    folder = save_classifier(name, tmp_path / "nli")
    run = processors.train(example_records()["train"][:16], folder, tmp_path / "out", max_steps=2, learning_rate=1e-2)
    assert run.predictor.processor.option_layout == layout
    in_pairs = logits_of(run.predictor.model, JevProcessor.from_backbone(folder), RECORDS)
    assert_close(in_pairs, stock_logits(tmp_path / "out", as_pair))
    assert (in_pairs - stock_logits(folder, as_pair)).abs().max() > 1e-2


def test_a_long_state_is_cut_and_counted(tmp_path):
    predictor = Predictor.from_pretrained(save_classifier("bert", tmp_path))
    with pytest.warns(JevWarning, match="cut"):
        assert predictor({"state": "late " * 900, "questions": QUESTIONS})["cut"]


def test_a_reranker_from_sentence_transformers_is_no_bi_encoder(tmp_path):
    save_classifier("bert", tmp_path, ["LABEL_0"])
    (tmp_path / "modules.json").write_text("[]")
    assert Predictor.from_pretrained(tmp_path).processor.option_layout == "entailment"


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(UnsupportedBackbone, match="sad, glad"):
        start(save_classifier("bert", tmp_path / "mood", ["sad", "glad"]), "entailment")
    with pytest.raises(UnsupportedBackbone, match="its config has .*option_layout='entailment'"):
        start(save_classifier("deberta-v2", tmp_path / "nli", conv_kernel_size=3), "entailment-tree")
