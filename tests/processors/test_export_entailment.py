"""An entailment model's export answers any question as the model does."""

import json
import shutil

import pytest

import processors
from jev_dataset import JevError
from jev_dataset.example import example_records
from processors import Predictor

from ..support.classifiers import save_classifier
from ..support.processes import python
from ..support.records import FIXTURES, flat, make_records, write

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
TREE = FIXTURES / "v4" / "ensemble" / "member-1"
STORED = FIXTURES / "v5" / "open-export"  # of that model
OWN = example_records()["train"][:24]
WIDE = {"type": "choice", "instructions": "It is about {}.", "criteria": {f"topic_{n}": "a b " * n for n in range(30)}}
NEW = [
    *make_records(8),
    {"state": "My parcel <s> is late. " * 60, "questions": {"wide": WIDE}},
    {**OWN[0], "state": ""},
]
DEBERTA_3 = {
    "share_att_key": True,
    "position_buckets": 16,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}


def assert_alike(model, export, records=NEW, **options):
    wanted, given = (Predictor.from_pretrained(name, **options)(records) for name in (model, export))
    assert flat([{**each, "model": ""} for each in given]) == pytest.approx(
        flat([{**each, "model": ""} for each in wanted]), abs=1e-4
    )
    return given


@pytest.mark.slow
def test_an_untrained_deberta_has_the_same_bias_taken_out(tmp_path):
    model = save_classifier("deberta-v2", tmp_path / "model", **DEBERTA_3, num_hidden_layers=1)
    processors.export(model, export := tmp_path / "onnx")
    assert flat(assert_alike(model, export)) != pytest.approx(flat(assert_alike(model, export, debias=False)), abs=1e-3)
    processors.calibrate(model, OWN, output=tmp_path / "calibrated")
    processors.calibrate(export, OWN)
    assert Predictor.from_pretrained(export).policy.temperatures
    assert_alike(tmp_path / "calibrated", export)


def test_a_stored_export_of_a_trained_tree_answers_as_that_does():
    assert "familiarity" in assert_alike(TREE, STORED, [*NEW, *OWN])[0]
    with pytest.raises(JevError, match="does not fit, even alone"):
        Predictor.from_pretrained(STORED)({"state": "a", "questions": {"q": {**WIDE, "instructions": "b " * 900}}})


def test_an_export_skips_what_its_model_skips(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "skipping") / "jev_export.json"
    path.write_text(path.read_text().replace('"raise"', '"skip"'))
    model = Predictor.from_pretrained(TREE, on_overflow="skip")
    too_long = {"state": "a", "questions": {"q": {**WIDE, "instructions": "b " * 900}}}
    for records in ([too_long], [too_long, {**OWN[0], "questions": too_long["questions"] | OWN[0]["questions"]}]):
        assert_alike(model, path.parent, records)


WITHOUT_TORCH = """
import sys
from processors.cli.main import main
sys.exit(main(["predict", *sys.argv[1:]]) or len({"torch", "transformers"} & set(sys.modules)))
"""


def test_exports_answer_as_one_without_torch(router, exported, tmp_path):
    asked = Predictor.from_pretrained(exported).questions
    texts = [{"state": state, "questions": asked} for state in ("My parcel is late.", "Charged twice!")]
    python(
        "-c",
        WITHOUT_TORCH,
        f"{STORED}+{exported}",
        write(tmp_path / "in.jsonl", texts),
        "-o",
        tmp_path / "out.jsonl",
    )
    given = [json.loads(line)["answers"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    wanted = [response["answers"] for response in Predictor.from_pretrained([TREE, router])(texts)]
    assert flat(given) == pytest.approx(flat(wanted), abs=1e-4)
    Predictor.from_pretrained([STORED, exported]).save_pretrained(tmp_path / "pair")
    assert flat([each["answers"] for each in Predictor.from_pretrained(tmp_path / "pair")(texts)]) == pytest.approx(
        flat(given)
    )


@pytest.mark.slow
def test_a_trained_tree_keeps_its_policy_and_int8_drops_the_thresholds(tmp_path):
    backbone = save_classifier("deberta-v2", tmp_path / "backbone", **DEBERTA_3)
    settings = {"max_steps": 3, "error_rate": 0.9, "save_strategy": "no"}
    run = processors.train(example_records(), backbone, tmp_path / "model", **settings)
    processors.rename(run.predictor, {"team": {"billing": "money"}}, model := tmp_path / "renamed")
    assert processors.export(model, tmp_path / "onnx").has_guarantee
    texts = [{"state": record["state"]} for record in example_records()["test"][:20]]
    given = assert_alike(model, tmp_path / "onnx", [*texts, *NEW])
    assert "familiarity" in given[0] and "money" in given[0]["answers"]["team"]["probabilities"]
    assert not all(answer["needs_review"] for response in given for answer in response["answers"].values())
    assert not list((tmp_path / "onnx").glob("*trained_on*"))
    small = processors.export(model, tmp_path / "int8", int8=True, data=texts)
    assert not small.has_guarantee and small.changed < small.answers / 4
    responses = Predictor.from_pretrained(tmp_path / "int8")(texts)
    assert all(answer["needs_review"] for response in responses for answer in response["answers"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, layout",
    [*((name, "entailment-tree") for name in ("roberta", "modernbert", "deberta-v2")), ("qwen3", "entailment")],
)
def test_other_architectures(name, layout, tmp_path):
    model = Predictor.from_pretrained(save_classifier(name, tmp_path / "model"), option_layout=layout)
    processors.export(model, tmp_path / "onnx")
    assert_alike(model, tmp_path / "onnx")


def test_an_exports_settings_are_part_of_its_fingerprint(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "copy") / "jev_export.json"
    before = Predictor.from_pretrained(path.parent).scorer.fingerprint()
    path.write_text(path.read_text().replace('"raise"', '"skip"'))
    assert before == Predictor.from_pretrained(STORED).scorer.fingerprint()
    assert before != Predictor.from_pretrained(path.parent).scorer.fingerprint()
