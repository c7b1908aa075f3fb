"""Long states as passages, against the bi-encoder, each record alone, and the formula written out."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jev_dataset
import processors
from jev_dataset import JevWarning
from processors import JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone
from processors.methods.passages import readout as pooling
from processors.methods.passages import readout as readout
from processors.methods.passages.layout import fields, fitted, sentences
from processors.methods.passages.readout import PassageProblem

from ..support.oracle import assert_close, gradients
from ..support.sentences import save_encoder
from ..support.tickets import TOPICS

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
WORDS = [
    "the",
    "weather",
    "was",
    "warm",
    "and",
    "we",
    "walked",
    "to",
    "a",
    "lake",
    "near",
    "town",
    "with",
    "some",
    "old",
    "friends",
]
TEAM = {"team": {"type": "choice", "instructions": "Which team?", "criteria": list(TOPICS)}}


def long_ticket(number, sentences=60):
    rng, team = random.Random(number), list(TOPICS)[number % 3]
    parts = [" ".join(rng.sample(WORDS, 8)).capitalize() + "." for _ in range(sentences)]
    parts.insert(rng.randrange(sentences), f"Sorry but {TOPICS[team]} again.")
    return {"state": " ".join(parts), "questions": {"team": {**TEAM["team"], "label": team}}}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_encoder("bert", tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def run(backbone, tmp_path_factory):
    records = {"train": list(map(long_ticket, range(60)))}
    return processors.train(records, backbone, tmp_path_factory.mktemp("long") / "model", freeze_backbone=True)


@pytest.fixture
def untrained(backbone):
    processor = JevProcessor.from_backbone(backbone, option_layout="passages")
    return PackedDecisionModel.from_backbone(backbone, processor), processor


PIECES = [
    "Word ",
    "x",
    ". ",
    "\n",
    "\r\n",
    "\n\n",
    " ",
    "\t",
    "你好",
    "。",
    "です！",
    "😀",
    "e\u0301",
    '"',
    "f(x);",
    "\0",
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(PIECES) | st.text(max_size=3), st.sampled_from([1, 1, 3, 900]))),
    st.integers(1, 90),
)
def test_no_character_is_lost(pieces, most):
    text = "".join(piece * times for piece, times in pieces[:12])
    found = fitted(sentences(*fields(text)), lambda own: np.array([len(each.text) for each in own]), most)
    assert "".join(each.text for each in found) == text and max(len(each.text) for each in found) <= most


@pytest.mark.parametrize(
    "parts",
    [
        ["Dr. Smith paid $3.50 for it. ", "1. The second one is here."],
        ["我的银行卡昨天丢了。", "请问我应该怎么办呢？", "これはペンではありません。"] * 300,
        ["12:00:01 INFO started the job\n", "12:00:02 ERROR disk is full\r\n", "    return self.x.y(z)"],
    ],
)
def test_sentences_and_lines_end_passages(parts):
    assert [each.text for each in sentences(*fields("".join(parts)))] == parts


def test_short_texts_get_the_bi_encoders_answers(backbone):
    records = [long_ticket(number, 2) for number in range(12)]
    own, plain = (Predictor.from_pretrained(backbone, option_layout=each) for each in ("passages", "bi-encoder"))
    for _ in ("untrained", "fitted"):
        for one, other in zip([own(records[0]), *own(records)], [plain(records[0]), *plain(records)]):
            assert one["answers"]["team"]["probabilities"] == pytest.approx(
                other["answers"]["team"]["probabilities"], abs=1e-4
            )
        for each in (own, plain):
            processors.fit_head(each.model, each.processor, each.processor.encode_dataset(load(records)))


def load(records):
    return jev_dataset.load(records)["train"]


def test_the_formula_and_its_chunks(monkeypatch):
    torch.manual_seed(0)
    rows, vectors, counts = torch.randn(5, 10), torch.randn(9, 4), np.array([3, 1, 5])
    wanted = [
        [
            ((x @ row[5:9]).softmax(0) @ (x @ row[:4]).exp()).log()
            + row[9] * (x @ row[5:9]).exp().mean().log()
            + row[4]
            for row in rows
        ]
        for x in vectors.split(counts.tolist())
    ]
    monkeypatch.setattr(pooling, "_CHUNK", 10)
    assert_close(readout.PassageReadout.row_logits(None, rows, vectors, counts), torch.tensor(wanted))


def test_recomputed_parts_give_the_same_gradients(untrained, monkeypatch):
    model, processor = untrained
    batch = processors.JevCollator(processor)(list(processor.encode_dataset(load([long_ticket(0), long_ticket(1)]))))
    wanted = gradients(model(**batch).loss, model)
    monkeypatch.setattr(readout, "_KEPT_TOKENS", 10)
    monkeypatch.setattr(readout, "_PART_TOKENS", 100)
    assert_close(gradients(model(**batch).loss, model), wanted)


def test_a_repeated_passage_is_read_once(untrained):
    predict, ticket, signature = Predictor(*untrained), long_ticket(0), "\nKind regards from the whole team."
    once, often = (predict({**ticket, "state": ticket["state"] + signature * times}) for times in (1, 50))
    assert once == often


@pytest.mark.parametrize("truncate", ["tail", "head", "middle"])
def test_a_state_past_the_limit_is_cut_and_says_so(backbone, truncate):
    predict = Predictor.from_pretrained(backbone, option_layout="passages", max_state=600, truncate=truncate)
    for count in (100, 3000):
        text = (ticket := long_ticket(0, count))["state"]
        with pytest.warns(JevWarning, match="cut"):
            response = predict(ticket, explain=True)
        assert response["cut"] and response["answers"]["team"]["review_reason"] == "cut"
        halves = {2 * each["start"] // len(text) for each in response["answers"]["team"]["evidence"]}
        assert halves == {"tail": {0}, "head": {1}, "middle": {0, 1}}[truncate]
        assert response["usage"]["input_tokens"] < 680


def test_train_chooses_passages_and_finds_the_deciding_sentence(run, tmp_path):
    assert run.predictor.processor.option_layout == "passages"
    tickets, found = list(map(long_ticket, range(100, 130))), []
    run.predictor.save_pretrained(tmp_path)
    for ticket, response in zip(tickets, Predictor.from_pretrained(tmp_path)(tickets, explain=True)):
        answer, team = response["answers"]["team"], ticket["questions"]["team"]["label"]
        weights = [each["weight"] for each in answer["evidence"]]
        assert answer["choice"] == team and "cut" not in response
        found.append(TOPICS[team] in answer["evidence"][0]["text"])
        assert weights == sorted(weights, reverse=True) and sum(weights) <= 1.0001
        assert all(ticket["state"][each["start"] : each["end"]] == each["text"] for each in answer["evidence"])
    assert np.mean(found) > 0.6  # of three options, one can be told by the absence of the others


def test_evidence_names_the_field_and_reaches_tables_and_the_report(run, tmp_path):
    body = "😀 " + long_ticket(1)["state"].replace("Sorry", "<b>Sorry")
    top = run.predictor({"state": {"id": 3, "mail": [{"body": body}]}}, explain=True)["answers"]["team"]["evidence"][0]
    assert top["field"] == "mail[0].body" and body[top["start"] : top["end"]] == top["text"]
    assert "billed" in run.predictor(pd.DataFrame({"state": [body]}), explain=True).team_evidence[0]
    assert run.predictor(" Hello ", explain=True)["answers"]["team"]["evidence"] == [
        {"text": "Hello", "start": 1, "end": 6, "weight": 1.0}
    ]
    page = processors.evaluate(run.predictor, [{**long_ticket(0), "state": body}]).to_html()
    assert (
        "<th>evidence" in page.replace(' class="text"', "")
        and "&lt;b&gt;Sorry but you billed" in page
        and "<b>Sorry" not in page
    )


def test_what_cannot_explain_or_export_says_so(run, backbone, tmp_path):
    with pytest.raises(ValueError, match="cannot explain"):
        Predictor.from_pretrained(backbone, option_layout="bi-encoder")("Hello", explain=True)
    with pytest.raises(UnsupportedBackbone, match="passages layout cannot be exported.*split"):
        processors.export(run.predictor, tmp_path / "onnx")


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}])
def test_fine_tuning_changes_the_answers_and_keeps_them_right(run, backbone, tmp_path, settings):
    records = {"train": [long_ticket(number, 20) for number in range(12)]}
    frozen, tuned = (
        processors.train(records, backbone, tmp_path / name, option_layout="passages", **own).predictor(
            records["train"]
        )
        for name, own in {"frozen": {"freeze_backbone": True}, "tuned": {"max_steps": 3, **settings}}.items()
    )
    assert [each["answers"]["team"]["choice"] for each in tuned] == list(TOPICS) * 4
    assert tuned[0]["answers"] != frozen[0]["answers"]


def test_the_solvers_gradient_is_autograds(monkeypatch):
    monkeypatch.setattr("processors.methods.passages.readout._CHUNK", 12)
    torch.manual_seed(0)
    sizes, vectors, rows = np.array([3, 1, 4, 2]), torch.randn(10, 5), torch.randn(3, 12, requires_grad=True)
    targets = torch.rand(4, 3).softmax(1)
    states, pairs = np.arange(4), np.tile(np.arange(3), 4)
    problem = PassageProblem(
        vectors[:4], states, np.full(4, 3), states * 0, pairs, targets.flatten().numpy(), vectors, sizes
    )
    weights, bias, query, gain = rows.split([5, 1, 5, 1], 1)
    wanted = 0
    for state, target in zip(vectors.split(sizes.tolist()), targets):
        relevance = query @ state.T
        logits = (relevance.softmax(1) * (weights @ state.T).exp()).sum(1).log()
        logits = logits + gain[:, 0] * relevance.exp().mean(1).log() + bias[:, 0]
        wanted = wanted + torch.nn.functional.cross_entropy(logits, target)
    loss, gradient = problem.loss_and_gradient(rows)
    assert loss == pytest.approx(wanted.item(), abs=1e-4)
    assert_close(gradient, torch.autograd.grad(wanted, rows)[0])
