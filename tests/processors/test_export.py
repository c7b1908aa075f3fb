"""The exported folder, run as its README says, against `Predictor`."""

import json
import re

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import jev_dataset
import processors
from jev_dataset.example import example_records
from processors import JevProcessor, PackedDecisionModel, Predictor, UnsupportedBackbone
from processors.artifacts.policy import Policy
from processors.deploy.graph import awkward_texts, standalone_tokenizer
from processors.methods.biencoder.layout import SentencePrompt

from ..support.zoo import make_backbone, make_tokenizer

pytest.importorskip("onnxruntime")
RECORDS = example_records()["train"][:40]
QUESTIONS = {name: {key: q[key] for key in q if key != "label"} for name, q in RECORDS[0]["questions"].items()}
TEXTS = ["", "Hi", "Text that spells <s> and reserved_special_token_101", "My parcel is late, é! " * 30]


def predictor(name, **settings):
    processor = JevProcessor(make_tokenizer(), max_state=24, **settings)
    model = PackedDecisionModel.from_backbone(make_backbone(name, num_hidden_layers=2), processor)
    if model.config.readout == "similarity":
        processors.fit_head(model, processor, processor.encode_dataset(jev_dataset.load(RECORDS, split="train")))
    predict = Predictor(model, processor)
    predict.policy = Policy({"choice": 0.3, "noul": 2.0})
    return predict


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {"truncate": "head"}),
        ("mpnet", {"option_layout": "bi-encoder", "truncate": "middle"}),
    ],
)
@pytest.mark.slow
def test_the_folder_answers_as_predictor_does(name, settings, tmp_path, monkeypatch):
    predict = predictor(name, **settings)
    questions = {**QUESTIONS, "team": {**QUESTIONS["team"], "criteria": {**QUESTIONS["team"]["criteria"], "new": None}}}
    found = processors.export(predict, tmp_path / "out", questions=questions)
    monkeypatch.chdir(tmp_path / "out")
    code = re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code.replace('["Your text", "Another text"]', json.dumps(TEXTS)), names)
    assert found.columns == len(names["labels"]) == 10 and len(code.splitlines()) <= 10
    for text, row in zip(TEXTS, names["probabilities"]):
        answers = predict({"state": text, "questions": questions})["answers"]
        shares = {
            name: each.get("probabilities") or {"false": 1 - each["noul"], "true": each["noul"]}
            for name, each in answers.items()
        }
        np.testing.assert_allclose(row, [shares[question][option] for question, option in names["labels"]], atol=1e-4)
    assert b"site-packages" not in (tmp_path / "out/model.onnx").read_bytes()


@pytest.mark.slow
def test_int8_with_the_models_own_questions(trained, data, cli):
    found = cli("export", trained, "-o", "out", "--int8", "--data", data, "--json").json
    assert found["error"] < 1e-4 and found["changed"] < found["answers"] / 10


def test_what_cannot_be_exported_is_named_and_leaves_nothing(tmp_path):
    with pytest.raises(UnsupportedBackbone, match="mamba cannot be exported"):
        processors.export(predictor("mamba"), tmp_path / "out", questions=QUESTIONS)
    with pytest.raises(ValueError, match="no fixed questions"):
        processors.export(predictor("llama"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def unigram():
    pieces = [("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *((each, -3.0) for each in ["▁", "▁query", *"<>/:sabquery"])]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def with_words():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([AddedToken("  ", normalized=True), AddedToken("parcel", normalized=False)])
    return tokenizer


@pytest.mark.parametrize("make", [make_tokenizer, with_words, unigram])
@pytest.mark.parametrize(
    "prompt", [SentencePrompt("query: "), SentencePrompt("Query:", lower_case=True), SentencePrompt()]
)
def test_the_tokenizer_file_gives_the_processors_ids(make, prompt):
    processor = JevProcessor(make(), option_layout="bi-encoder", prompt=prompt)
    tokenizer, table = standalone_tokenizer(processor)
    for text in [*awkward_texts(processor), "parcel", "a parcel  b</s>", "<s>"]:
        ids = np.array(Tokenizer.from_str(tokenizer.to_str()).encode(text).ids)
        assert (ids if table is None else table[ids]).tolist() == processor.plain([prompt.state(text)])[0].tolist(), (
            text
        )
