"""The bi-encoder's layout and head, against sentence-transformers, each text alone, and scikit-learn."""

import copy
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import models
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import jev_dataset
from jev_dataset import JevWarning
from jev_dataset.example import example_records
from processors import JevCollator, JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone, fit_head, pack
from processors.methods.biencoder import logistic
from processors.methods.biencoder.few_labels import with_options_as_states
from processors.methods.biencoder.layout import SentencePrompt
from processors.methods.biencoder.readout import text_reader
from processors.methods.biencoder.texts import parse_batch
from processors.modeling import loading

from ..support.oracle import assert_close, encode, gradients, logits_of, option_logits
from ..support.records import make_records
from ..support.sentences import save_encoder, save_sentence_encoder
from ..support.zoo import make_tokenizer

EXAMPLE = example_records()
TEXTS = ["My Parcel is late.", "refund", "Please fix this right now, " * 6]


def build(name, **options):
    processor = JevProcessor.from_backbone(name, option_layout="bi-encoder", **options)
    return PackedDecisionModel.from_backbone(name, processor), processor


def choice(state, options, instructions="Which?", **fields):
    return {
        "state": state,
        "questions": {"q": {"type": "choice", "instructions": instructions, "criteria": options, **fields}},
    }


def shares(predictor, record):
    return predictor(record)["answers"]["q"]["probabilities"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture
def fitted(encoder):
    model, processor = build(encoder)
    fit_head(model, processor, encode(processor, EXAMPLE["train"][:120]))
    torch.manual_seed(0)
    torch.nn.init.normal_(model.head.outer.weight, std=0.05)
    return model, processor


@pytest.mark.parametrize(
    "settings",
    [
        {"text": {"max_seq_length": 12, "do_lower_case": True}, "after": [models.Normalize()]},
        {"pooling": "cls", "after": [models.Dense(32, 12), models.Normalize()], "name": "mpnet"},
        {"pooling": ("max", "mean_sqrt_len_tokens"), "truncate_dim": 40, "name": "roberta"},
        {"pooling": ("weightedmean", "lasttoken"), "name": "qwen3", "prompts": {"query": "Ask: ", "document": "Doc: "}},
        {"prompts": {"sort": "Sort this:"}, "default_prompt_name": "sort", "include_prompt": False},
    ],
    ids=["length", "dense", "modes", "prompts", "unpooled-prompt"],
)
def test_untrained_vectors_are_those_of_sentence_transformers(settings, tmp_path):
    folder, library = save_sentence_encoder(tmp_path, **settings)
    with pytest.warns(JevWarning, match="zero-shot.*uncalibrated.*nouls"):
        Predictor.from_pretrained(folder, option_layout="bi-encoder").save_pretrained(tmp_path / "saved")
    predictor = Predictor.from_pretrained(tmp_path / "saved")
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", JevWarning)  # of the cut
        batch = JevCollator(predictor.processor)(list(encode(predictor.processor, [choice(t, TEXTS) for t in TEXTS])))
        asked = parse_batch(batch)
        texts, chosen = asked.texts, np.concatenate([asked.passages, asked.options[:3]])
        found = text_reader(predictor.model).embed(texts.tokens(chosen), texts.sizes[chosen], texts.is_state[chosen])
        answers = torch.tensor([list(shares(predictor, choice(text, TEXTS)).values()) for text in TEXTS])
    names = ("query", "document") if "query" in settings.get("prompts", {}) else (None, None)
    states, options = (library.encode(TEXTS, prompt_name=name, convert_to_tensor=True) for name in names)
    assert_close(found, torch.cat([states, options]))
    assert_close(answers, (15 * normalize(states) @ normalize(options).T).softmax(1))


def test_modules_that_it_cannot_follow_are_refused(tmp_path):
    with pytest.raises(UnsupportedBackbone, match="LayerNorm"):
        build(save_sentence_encoder(tmp_path, after=[models.LayerNorm(32)])[0])


@pytest.mark.parametrize(
    "name, path",
    [("bert", "tiles"), ("modernbert", "tiles"), ("llama", "tiles"), ("mpnet", "padded"), ("deberta-v2", "padded")],
)
def test_logits_and_gradients_equal_each_text_alone(name, path, tmp_path):
    model, processor = build(save_encoder(name, tmp_path))
    options = [TEXTS, TEXTS[:2], ["late", "early " * 12]]
    records = [choice(text, offered, label=offered[1]) for text, offered in zip(TEXTS, options)]

    def vector(text):
        return normalize(model.backbone(input_ids=torch.tensor([processor.tokenizer.encode(text)]))[0].mean(1))[0]

    wanted = [torch.stack([15 * vector(text) @ vector(o) for o in offered]) for text, offered in zip(TEXTS, options)]
    loss = -torch.stack([logits.log_softmax(0)[1] for logits in wanted]).mean()
    batch = JevCollator(processor, return_mask=True)(list(encode(processor, records)))
    assert model.verdict.path.name == path
    assert_close(option_logits(model, batch), torch.cat(wanted))
    for module in model.train().modules():
        module.p = 0.0  # of dropout
    assert_close(gradients(model(**batch).loss, model.backbone), gradients(loss, model.backbone))


def test_the_mask_lets_a_text_see_only_itself(encoder):
    model, processor = build(encoder)
    batch = JevCollator(processor, return_mask=True)(list(encode(processor, make_records(3))))
    is_text, part = (batch["roles"] > 0) & (batch["roles"] < 4), batch["part_start"]
    assert torch.equal(batch["attention_mask"][:, 0][is_text], (part[:, :, None] == part[:, None])[is_text])
    assert batch["input_ids"].max() < len(model.get_input_embeddings().weight) == 704
    with pytest.raises(ValueError, match="mask of your own"):
        model(**{**batch, "attention_mask": torch.ones_like(batch["attention_mask"])})


def test_no_answer_depends_on_company_order_or_route(fitted):
    model, processor = fitted
    records = copy.deepcopy(EXAMPLE["test"][:4]) + make_records(6)
    records[0]["questions"]["team"]["criteria"]["legal"] = None
    alone = [{"state": r["state"], "questions": {name: q}} for r in records for name, q in r["questions"].items()]
    with torch.no_grad():
        wanted = [logits_of(model, processor, [record]) for record in alone]
        batch = JevCollator(processor, shuffle_options=True)(list(pack(encode(processor, records), processor, 9999)))
        assert not (order := batch["option_index"][batch["option_index"] >= 0]).equal(order.sort().values)
        assert_close(option_logits(model, batch)[order.argsort()], torch.cat(wanted))
    predictor = Predictor(model, processor)
    with pytest.warns(JevWarning, match="not trained on"):
        found = predictor.probabilities(predictor.logits(jev_dataset.load(records)["train"].data.table))
        together, singly = predictor(records), [predictor(record) for record in records]
    assert_close(torch.tensor(sum(found, [])), torch.cat([logits.softmax(0) for logits in wanted]))
    for one, other in zip(together, singly):
        assert one["usage"] == other["usage"]
        for name, answer in one["answers"].items():
            key = "noul" if "noul" in answer else "probabilities"
            assert other["answers"][name][key] == pytest.approx(answer[key], abs=1e-4)


def test_each_text_is_read_once_and_a_learnt_option_never(fitted):
    model, processor = fitted
    read, predictor = [], Predictor(model, processor)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))

    def size(*texts):
        return sum(len(processor.tokenizer.encode(text)) for text in texts)

    def cost(records):
        read.clear()
        predictor(records)
        return sum(read)

    known = {**EXAMPLE["test"][0], "state": "late"}
    assert cost([known] * 5) == cost(known) == size("late")
    with pytest.warns(JevWarning, match="'q' with this wording"):
        assert cost([choice("late", TEXTS)] * 5) == size("late", "Which?", *TEXTS)
    assert cost([choice("soon", TEXTS)]) == cost(choice("soon", TEXTS[:2])) == size("soon")


def test_a_new_option_gets_what_its_text_earns_and_rewording_warns(fitted):
    predictor, asked = Predictor(*fitted), EXAMPLE["test"][0]["questions"]["team"]
    known = choice("the lawyer", asked["criteria"], asked["instructions"])
    before = shares(predictor, known)
    with pytest.warns(JevWarning, match="with the option 'the lawyer'.*restore its wording"):
        after = shares(
            predictor, choice("the lawyer", {**asked["criteria"], "the lawyer": None}, asked["instructions"])
        )
    new = after.pop("the lawyer")
    assert {name: share / (1 - new) for name, share in after.items()} == pytest.approx(before, abs=1e-4)
    fitted[0].head.set_table(np.zeros(0, np.int64), torch.zeros(0, 33))
    by_text = shares(predictor, choice("the lawyer", {**asked["criteria"], "the lawyer": None}, asked["instructions"]))
    assert new == pytest.approx(by_text["the lawyer"], abs=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_predictor_follows_its_model_through_training(fused, encoder):
    model, processor = build(encoder)
    predictor, record = Predictor(model, processor), choice("late", TEXTS, label="refund")
    before = shares(predictor, record)
    model(**JevCollator(processor)(list(encode(processor, [record])))).loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-2, fused=fused).step()
    assert before != shares(predictor, record) == shares(Predictor(model, processor), record)


@pytest.mark.parametrize("table", [False, True])
def test_the_same_options_learn_opposite_answers_under_other_instructions(table, encoder):
    model, processor = build(encoder)
    records = [
        choice(state, ["a", "b"], asking, label="ab"[first ^ second])
        for first, state in enumerate(TEXTS[:2])
        for second, asking in enumerate(["Which is right?", "Which is wrong?"])
    ]
    encoded = encode(processor, records * 4)
    batch, optimizer = JevCollator(processor)(list(encoded)), torch.optim.Adam(model.head.parameters(), 1e-2)
    if table:
        assert fit_head(model, processor, encoded).pairs == 4
    for _ in range(0 if table else 60):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    assert model(**batch).loss < 0.2


def regression(noise, seed=0):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(400, 30)).astype(np.float32)
    vectors /= np.sqrt(vectors.var(0).sum())
    labels = (vectors[:, :3] + noise * rng.normal(size=(400, 3))).argmax(1)
    pairs, targets = np.tile(np.arange(3), 400), np.eye(3)[labels].ravel()
    return logistic.Problem(
        torch.from_numpy(vectors), np.arange(400), np.full(400, 3), np.zeros(400, int), pairs, targets
    )


@pytest.mark.parametrize("noise, strength", [(0.02, 0.05), (5, 5)])
def test_the_frozen_fit_is_scikit_learns_with_a_penalty_that_suits_the_noise(noise, strength, monkeypatch):
    monkeypatch.setattr(logistic, "_CHUNK", 200)
    problem = regression(noise)
    lines = logistic.fit_weights(problem, torch.zeros(3, 31))
    oracle = LogisticRegression(C=1 / strength, tol=1e-8, max_iter=999)
    oracle.fit(problem.vectors, problem.targets.reshape(-1, 3).argmax(1))
    found = (problem.vectors @ lines[:, :-1].T + lines[:, -1]).softmax(1)
    assert_close(found, torch.tensor(oracle.predict_proba(problem.vectors)).float(), 5e-3)


def test_soft_labels_and_teachers_are_fitted(encoder):
    model, processor = build(encoder)
    record = choice("late", ["a", "b"], soft={"a": 0.9, "b": 0.1}, teacher={"a": 0.3, "b": 0.7})
    fit_head(model, processor, encode(processor, [record] * 40), teacher_mix=0.5)
    assert shares(Predictor(model, processor), record)["a"] == pytest.approx(0.6, abs=0.01)


def test_dropping_tokens_touches_only_the_states(encoder):
    _, processor = build(encoder)
    packs = list(pack(encode(processor, EXAMPLE["train"][:40] + [choice("a", TEXTS)] * 9), processor, 99999))
    whole, thin = JevCollator(processor)(packs), JevCollator(processor, drop_tokens=0.5)(packs)
    assert 0.5 < (thin["roles"] == 1).sum() / (whole["roles"] == 1).sum() < 0.65
    assert torch.equal(thin["input_ids"][thin["roles"] != 1], whole["input_ids"][whole["roles"] != 1])
    assert ((thin["roles"] == 1) & (thin["position_ids"] == 2)).sum() == 49


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_quick_kernel_gives_the_plain_ones_result(monkeypatch):
    monkeypatch.setattr(loading, "_gains_from_onednn", lambda: True)
    torch.manual_seed(0)
    layer, inputs = torch.nn.Sequential(torch.nn.Linear(256, 300)), torch.randn(3, 256, 5).transpose(1, 2)
    wanted = layer(inputs)
    loading.use_quickest_fp32(layer)
    copied = copy.deepcopy(layer)
    with torch.no_grad():
        layer[0].weight.zero_()
        assert_close(copied(inputs), wanted, 1e-5)
    assert type(copied[0]) is loading.Linear and copied(inputs).requires_grad


def test_a_repositorys_side_and_lengths_and_the_users_prompts(tmp_path):
    folder, model = save_sentence_encoder(tmp_path)
    for name, more in [
        ("tokenizer_config", {"truncation_side": "left"}),
        ("sentence_bert_config", {"query_length": 9, "document_length": 7}),
    ]:
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | more))
    predictor = Predictor.from_pretrained(folder, query_prompt="query: ", option_layout="bi-encoder")
    predictor.save_pretrained(tmp_path / "m")
    saved = JevProcessor.from_pretrained(tmp_path / "m")
    assert (saved.settings.truncate, saved.settings.max_state, saved.settings.max_option) == ("head", 7, 5)
    assert saved.prompt.state("x") == "query: x"
    path.write_text(
        json.dumps({"modality_config": {"text": {"method": "get_text_features", "method_output_name": None}}})
    )
    with pytest.raises(ValueError, match="modality_config"):
        Predictor.from_pretrained(folder)
    Path(folder, "config.json").unlink()
    Path(folder, "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.StaticEmbedding"}]')
    with pytest.raises(ValueError, match="static embedding"):
        Predictor.from_pretrained(folder)


def test_an_options_text_gets_the_querys_prompt_as_an_example():
    processor = JevProcessor(
        make_tokenizer(), option_layout="bi-encoder", prompt=SentencePrompt("query: ", "passage: ")
    )
    asked = {"q": {"type": "choice", "criteria": ["billing", "shipping"], "label": "billing"}}
    found = with_options_as_states(encode(processor, [{"state": "shipping", "questions": asked}] * 4), processor)
    assert found[5]["input_ids"] == found[0]["input_ids"]
