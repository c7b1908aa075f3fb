"""An export decides as `Predictor` does: in its graph, through the ONNX scorer, and after it is calibrated itself."""

import json
import re
import shutil

import numpy as np
import pytest

import processors
from jev_dataset import JevError
from processors import Predictor

from ..support.tickets import QUICK, tickets

pytestmark = pytest.mark.filterwarnings("ignore::jev_dataset.JevWarning")
KNOWN = list(tickets(40, 300).text)
TEXTS = [*KNOWN, "", " \n\u200b", "Zebra quartz ####", KNOWN[0] * 7, KNOWN[0] * 40]


def as_the_readme(folder, texts, monkeypatch):
    monkeypatch.chdir(folder)
    code, names = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], {}
    exec(code.replace('["Your text", "Another text"]', repr(texts)), names)
    return names


def reasons(responses):
    return [[answer["review_reason"] for answer in each["answers"].values()] for each in responses]


def assert_graph_decides_as(responses, folder, texts, monkeypatch):
    found = as_the_readme(folder, texts, monkeypatch)
    assert found["needs_review"].tolist() == [list(map(bool, own)) for own in reasons(responses)]
    np.testing.assert_allclose(found["familiarity"], [each["familiarity"] for each in responses], atol=0.02)
    return found


def test_the_graph_and_the_scorer_decide_as_predictor_does(router, exported, monkeypatch):
    wanted, predict = Predictor.from_pretrained(router)(TEXTS), Predictor.from_pretrained(exported)
    assert {None, "empty", "cut", "unfamiliar"} <= {each for own in reasons(wanted) for each in own}
    assert reasons(predict(TEXTS)) == reasons(map(predict, TEXTS)) == reasons(wanted)
    for one, other in zip(predict(TEXTS), wanted):
        assert one.keys() == other.keys()
        assert one["answers"]["angry"] == pytest.approx(other["answers"]["angry"], abs=1e-4)
    assert_graph_decides_as(wanted, exported, TEXTS, monkeypatch)
    assert all(isinstance(name, str) for pair in json.loads((exported / "labels.json").read_text()) for name in pair)


def test_an_export_answers_only_its_own_questions(exported, tmp_path):
    predict = Predictor.from_pretrained(exported)
    team = predict.questions["team"]
    turned = {**team, "criteria": dict(reversed(team["criteria"].items()))}
    assert predict({"state": KNOWN[0], "questions": {"other": turned}})["answers"]["other"] == pytest.approx(
        predict(KNOWN[0])["answers"]["team"]
        | {"probabilities": pytest.approx(predict(KNOWN[0])["answers"]["team"]["probabilities"])}
    )
    with pytest.raises(JevError, match="not a question of this export"):
        predict({"state": "Hi", "questions": {"angry": {"type": "noul", "instructions": "Calm?"}}})
    with pytest.raises(ValueError, match="is an export"):
        processors.export(exported, tmp_path / "again")
    with pytest.raises(ValueError, match="takes no.*max_state"):
        Predictor.from_pretrained(exported, max_state=3)
    (shutil.copytree(exported, tmp_path / "old") / "jev_export.json").unlink()
    with pytest.raises(FileNotFoundError, match="export it again"):
        Predictor.from_pretrained(tmp_path / "old")


@pytest.mark.slow
def test_int8_vouches_for_nothing_until_it_is_calibrated(backbone, tmp_path, monkeypatch):
    """The model also has two columns, a score, and merged options."""

    def table(count, first):
        return tickets(count, first).assign(
            subject="Help", urgency=lambda rows: rows.angry.map({False: "low", True: "high"})
        )

    asked = {"team": "Which team?", "urgency": {"type": "score", "criteria": ["low", "high"]}}
    settings = {**QUICK, "questions": {"state": ["subject", "text"], "questions": asked}}
    run = processors.train(table(120, 0), backbone, tmp_path / "model", **settings)
    processors.rename(run.predictor, {"team": {"f1": "other", "account": "other"}}, tmp_path / "merged")
    found, folder = processors.export(tmp_path / "merged", tmp_path / "int8", int8=True), tmp_path / "int8"
    assert not found.has_guarantee and "guarantee does not hold" in " ".join(str(found).split())
    *labels, (_, about) = json.loads((folder / "labels.json").read_text())
    assert about["levels"] == {"urgency": ["low", "high"]} and about["state"]["columns"] == ["subject", "text"]
    texts = [*(f"subject: Help\ntext: {text}" for text in KNOWN), "subject: \ntext: "]
    assert len(labels) == 4 and as_the_readme(folder, texts, monkeypatch)["needs_review"].all()

    fresh = table(150, 120).replace({"team": {"f1": "other", "account": "other"}})
    processors.calibrate(folder, fresh)
    states = [*({"state": {"subject": "Help", "text": text}} for text in KNOWN), {"state": {"subject": "", "text": ""}}]
    decided = assert_graph_decides_as(Predictor.from_pretrained(folder)(states), folder, texts, monkeypatch)
    assert decided["needs_review"][:-1].mean() < 0.5 and decided["needs_review"][-1].all()
    assert processors.evaluate(folder, fresh).to_dict()["deployed"]["coverage"] > 0.5
