"""Other people's models answer as their own libraries have them answer, or are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, models

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors import JevProcessor, Predictor, UnsupportedBackbone

from ..support.classifiers import NLI, save_classifier
from ..support.sentences import save_encoder
from ..support.zoo import CHAT

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
PAIRS = [("My parcel is late.", "It is lost."), ("You billed me twice!", "The customer is angry.")]
RECORDS = example_records()["train"][:4]
RERANKER = ["LABEL_0"]
TEMPLATE = "{% for m in messages %}{{ 'Q' if m.role == 'query' else 'D' }}: {{ m.content }}\n{% endfor %}"


def edit(path, **changes):
    edited = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not None}))


def scores(folder, pairs=PAIRS, **options):
    records = [{"state": state, "questions": {"q": {"type": "noul", "instructions": claim}}} for state, claim in pairs]
    responses = Predictor.from_pretrained(folder, debias=False, **options)(records)
    return [response["answers"]["q"]["noul"] for response in responses]


def assert_refused(folder, words, error=UnsupportedBackbone, **options):
    for use in (
        lambda: Predictor.from_pretrained(folder, **options),
        lambda: processors.label(folder, RECORDS, **options),
        lambda: processors.evaluate(folder, RECORDS, **options),
    ):
        with pytest.raises(error, match=words):
            use()


@pytest.mark.parametrize("name", ["bert", "roberta", "qwen3"])
@pytest.mark.parametrize("default", ["ask", None])
def test_a_cross_encoder_gets_its_default_prompt(name, default, tmp_path):
    plain = save_classifier(name, tmp_path / "plain", RERANKER)
    stock = CrossEncoder(plain, prompts={"ask": "Judge this: ", "other": "No: "}, default_prompt_name=default)
    stock.save(folder := str(tmp_path / "saved"), create_model_card=False)
    Predictor.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    assert scores(folder) == pytest.approx(stock.predict(PAIRS), abs=1e-5) == scores(tmp_path / "ours")
    cut = scores(folder, [("late " * size, "It is lost.") for size in (40, 90)], truncate="head", max_state=20)
    unprompted = scores(plain, [("late " * 40, "It is lost.")] * 2, truncate="head", max_state=20)
    assert cut[0] == pytest.approx(cut[1]) and (cut == pytest.approx(unprompted)) == (default is None)


@pytest.mark.parametrize("labels, template", [(RERANKER, TEMPLATE), (RERANKER, CHAT), (NLI, TEMPLATE)])
def test_a_classifier_that_needs_its_template_is_refused(labels, template, tmp_path):
    folder = save_classifier("qwen3", tmp_path / "plain", labels)
    Path(folder, "chat_template.jinja").write_text(template)
    CrossEncoder(folder).save(str(tmp_path / "saved"), create_model_card=False)
    for model in (folder, tmp_path / "saved"):
        assert_refused(model, "chat template")


def test_a_template_that_is_not_used_changes_nothing(tmp_path):
    nli = save_classifier("qwen3", tmp_path / "nli")
    CrossEncoder(save_classifier("qwen3", tmp_path / "plain", RERANKER)).save(saved := str(tmp_path / "saved"))
    before = scores(nli)
    for folder in (nli, saved):
        Path(folder, "chat_template.jinja").write_text(CHAT)
    assert scores(nli) == before and scores(saved) == pytest.approx(CrossEncoder(saved).predict(PAIRS), abs=1e-5)
    edit(Path(saved, "sentence_bert_config.json"), do_lower_case=True)
    assert_refused(saved, "do_lower_case")


def test_a_cross_encoder_of_several_modules_is_no_sentence_encoder(tmp_path):
    dense = models.Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    modules = [models.Transformer(save_encoder("bert", tmp_path / "plain")), models.Pooling(32, "cls"), dense]
    CrossEncoder(modules=modules).save(folder := str(tmp_path / "saved"), create_model_card=False)
    assert_refused(folder, "CrossEncoder of Transformer, Pooling, Dense")
    with pytest.raises(UnsupportedBackbone, match="CrossEncoder of"):
        processors.train(RECORDS, folder, tmp_path / "out")


def test_a_reranker_needs_no_name_for_its_class(tmp_path):
    folder = save_classifier("bert", tmp_path, RERANKER)
    edit(tmp_path / "config.json", id2label=None, label2id=None, num_labels=1)
    assert scores(folder) == pytest.approx(CrossEncoder(folder).predict(PAIRS), abs=1e-5)


@pytest.mark.parametrize("name, count", [("bert", 2), ("bert", 3), ("qwen3", 3)])
def test_classes_without_names_are_told_so(name, count, tmp_path):
    folder = save_classifier(name, tmp_path / "plain", [f"LABEL_{number}" for number in range(count)])
    CrossEncoder(folder).save(str(tmp_path / "saved"), create_model_card=False)
    for model in (folder, tmp_path / "saved"):
        assert_refused(model, "LABEL_0, LABEL_1.*id2label")


def test_such_a_classifier_still_trains_with_sources_held_out(tmp_path):
    folder = save_classifier("bert", tmp_path / "mood", ["sad", "glad"])
    sources = [{"data": RECORDS, "name": "seen"}, {"data": example_records()["test"][:4], "name": "new"}]
    run = processors.train(jev_dataset.mix(sources, hold_out="new"), folder, tmp_path / "out", max_steps=1)
    assert run.predictor(RECORDS[0])["answers"]


@pytest.mark.parametrize("name", ["bert", "deberta-v2"])
def test_a_classifier_without_its_pooler_is_refused(name, tmp_path):
    folder = save_classifier(name, tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({key: weights[key].clone() for key in weights if "pooler" not in key}, path, {"format": "pt"})
    assert_refused(folder, "lacks .*pooler")
    assert Predictor.from_pretrained(folder, option_layout="bi-encoder")(RECORDS[0])["answers"]


def test_a_head_that_reads_every_token_gets_whole_pairs(tmp_path):
    folder = save_classifier("modernbert", tmp_path / "mean", RERANKER, classifier_pooling="mean")
    assert_refused(folder, "its head reads every token", option_layout="entailment-tree")
    processors.train(RECORDS, folder, trained := str(tmp_path / "out"), max_steps=1)
    assert scores(trained) == pytest.approx(CrossEncoder(trained).predict(PAIRS), abs=1e-5)


@pytest.mark.parametrize(
    "file, content, words",
    [
        ("readout.safetensors", "", "d3 or pplx-decider"),
        ("judge_config.json", "{}", "AutoTrust"),
        ("joint_head_config.json", "{}", "Clef"),
        ("decider_config.json", "{}", "decider"),
        ("rl_agent_config.json", "{}", "Laya"),
        ("pointer_head.safetensors", "", "K2-Type.*import"),
        ("head.pt", "", "Kev.*import"),
    ],
)
def test_another_projects_decision_model_is_refused_by_name(file, content, words, language_model, tmp_path):
    folder = shutil.copytree(language_model, tmp_path / "model")
    (folder / file).write_text(content)
    errors = (UnsupportedBackbone, OSError)
    for layout in (None, "likelihood", "letters"):
        assert_refused(folder, words, errors, option_layout=layout)
    with pytest.raises(errors, match=words):
        processors.train(RECORDS, folder, tmp_path / "out")
    (folder / "config.json").unlink()
    assert_refused(folder, words, errors)
    with pytest.raises(errors, match=words):
        JevProcessor.from_backbone(folder)
