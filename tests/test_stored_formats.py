"""Files written in earlier releases keep opening. Never regenerate them: add a folder for a new version."""

import json
import shutil
import warnings

import pytest

import processors
from jev_dataset.reader import Reader
from processors import ByteTokenizer, CompletionProcessor, JevProcessor, Predictor, RestrictedBPETokenizer, evaluate
from processors.preparing import EncodedFolder

from .support.oracle import encode
from .support.records import FIXTURES, TICKET, exactly, flat, read

V1 = FIXTURES / "v1"
V4 = FIXTURES / "v4"
WORDING = FIXTURES / "v5" / "wording"


def packed(sequences, processor):
    return list(processors.pack(sequences, processor, 4096))


def test_records_and_encoded_rows():
    assert exactly(read(V1 / "records.parquet")) == exactly([TICKET])
    stored, processor = EncodedFolder(V1 / "encoded"), JevProcessor(ByteTokenizer(), option_layout="isolated")
    stored.check(processor)
    added = ["state_digests", "asked", "weights", "jev_encoding"]
    assert list(stored.sequences("train").remove_columns(added)) == list(
        encode(processor, [TICKET]).remove_columns(added)
    )


def test_a_model_with_its_processor_and_tokenizer():
    found, wanted = (
        Predictor.from_pretrained(V1 / "model")(TICKET)["answers"],
        json.loads((V1 / "answers.json").read_text()),
    )
    assert found["angry"]["noul"] == pytest.approx(wanted["angry"]["noul"], abs=1e-5)
    assert found["team"]["probabilities"] == pytest.approx(wanted["team"]["probabilities"], abs=1e-5)


def test_the_restricted_tokenizer_and_the_completion_processor():
    assert RestrictedBPETokenizer.from_pretrained(V1 / "restricted").encode("my parcel now") == [3, 4, 5, 1]
    assert CompletionProcessor.from_pretrained(V1 / "completion").layout == "stacked"


@pytest.mark.parametrize("name", ["config.json", "jev_processor.json", "tokenizer_config.json"])
def test_a_later_version_is_refused(name, tmp_path):
    path = shutil.copytree(V1 / "model", tmp_path / "model") / name
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 9}))
    with pytest.raises(ValueError, match="format version 9"):
        Predictor.from_pretrained(path.parent)


def test_a_bi_encoder_of_version_2():
    wanted = json.loads((FIXTURES / "v2" / "answers.json").read_text())
    predictor = Predictor.from_pretrained(FIXTURES / "v2" / "model")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # an option that is no longer found in the table would warn
        found = predictor(TICKET)["answers"]
    assert found["angry"]["noul"] == pytest.approx(wanted["angry"]["noul"], abs=1e-5)
    assert found["team"]["probabilities"] == pytest.approx(wanted["team"]["probabilities"], abs=1e-5)


@pytest.mark.parametrize("name", ["likelihood", "letters", "passages", "renamed", "export"])
def test_version_3_with_its_policy_and_an_export(name):
    if name == "export":
        pytest.importorskip("onnxruntime")
    saved = json.loads((FIXTURES / "v3" / "answers.json").read_text())
    found = Predictor.from_pretrained(FIXTURES / "v3" / name)(saved["texts"])
    wanted = flat(saved["responses"][name])
    assert {key: flat(found)[key] for key in wanted} == pytest.approx(wanted, abs=1e-3)


def test_a_likelihood_model_of_version_3_weighs_a_description_as_it_did():
    question = {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"billing": "a refund", "post": "my parcel"},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the question that is new
        predictor = Predictor.from_pretrained(FIXTURES / "v3" / "likelihood")
        response = predictor({"state": "It is late.", "questions": {"q": question}})
    assert response["answers"]["q"]["probabilities"]["billing"] == pytest.approx(0.54258, abs=1e-4)


def test_a_models_questions(tmp_path):
    model = shutil.copytree(V1 / "model", tmp_path / "model")
    shutil.copy(FIXTURES / "v2" / "questions" / "jev_questions.json", model)
    (tmp_path / "t.csv").write_text('text,desk\n"Late,0\nNo cash,1\n')
    found = evaluate(model, tmp_path / "t.csv", resamples=0).summary["by"]["question"]["team"]["options"]
    assert {name: each["support"] for name, each in found.items()} == {"bank": 1, "post": 1}


@pytest.mark.parametrize("name", ["ensemble", "ensemble/member-1", "ensemble/member-2"])
def test_version_4_with_a_tree_and_a_likelihood_model_as_one(name):
    saved = json.loads((V4 / "answers.json").read_text())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the question that is new
        given = flat(Predictor.from_pretrained(V4 / name)(saved["records"]))
    wanted = flat(saved["responses"][name])
    assert {key: given[key] for key in wanted} == pytest.approx(wanted, abs=1e-3)


@pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
@pytest.mark.parametrize("version", ["4", "5"])
@pytest.mark.parametrize("member", ["member-1", "member-2"])
def test_a_processor_keeps_its_wording_and_its_shares_of_the_bias(member, version, tmp_path):
    saved = json.loads((WORDING / "answers.json").read_text())
    folder = shutil.copytree(V4 / "ensemble" / member, tmp_path / "model")
    if version == "5":
        shutil.copy(WORDING / member / "jev_processor.json", folder)
    Predictor.from_pretrained(folder).save_pretrained(tmp_path / "again")
    wanted = flat(saved["answers"][version][member])
    for model in (folder, tmp_path / "again"):
        given = flat(Predictor.from_pretrained(model)(saved["record"])["answers"])
        assert {key: given[key] for key in wanted} == pytest.approx(wanted, abs=3e-6)


def test_an_encoded_folder_keeps_its_wording(classifier, tmp_path):
    processors.encode([TICKET], classifier, tmp_path / "new")
    assert not EncodedFolder(tmp_path / "new").prompt.drops_verbs
    (path,) = (tmp_path / "new").glob("*/encoding.json")
    manifest = json.loads(path.read_text()) | {"format_version": 2, "records": {"train": 1}}
    manifest["processor"]["prompt"] = {"name": "entailment"}
    path.write_text(json.dumps(manifest))
    assert EncodedFolder(tmp_path / "new").prompt == JevProcessor.from_pretrained(V4 / "ensemble" / "member-1").prompt

    (shard,) = shutil.copytree(V4 / "encoded", tmp_path / "stored").iterdir()
    shutil.copy(WORDING / "encoding.json", shard)
    EncodedFolder(shard.parent).check(JevProcessor(ByteTokenizer(), option_layout="isolated"))


def test_a_corpus_and_sequences_of_version_2():
    assert exactly(read(V4 / "corpus")) == exactly([{**TICKET, "source": TICKET.get("source", "source 1")}])
    assert Reader(V4 / "corpus").report.sources[0].licence == "MIT"
    processor = JevProcessor(ByteTokenizer(), option_layout="isolated")
    stored = EncodedFolder(V4 / "encoded").sequences("train")
    assert packed(stored, processor) == packed(encode(processor, [TICKET]), processor)


def test_sequences_of_version_3():
    processor = JevProcessor(ByteTokenizer(), option_layout="isolated")
    stored = EncodedFolder(FIXTURES / "v5" / "encoded").sequences("train")
    assert stored["jev_encoding"] == [3]
    assert packed(stored, processor) == packed(encode(processor, [TICKET]), processor)
