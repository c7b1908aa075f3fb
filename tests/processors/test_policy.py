"""`needs_review` is false only where a measurement vouches for it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jev_dataset
import processors
from jev_dataset import JevWarning
from jev_dataset.records.record import RecordParser
from processors import Predictor
from processors.artifacts.policy import Policy, to_answer
from processors.encoding.columns import State
from processors.evaluation.fitting import fit_policy
from processors.evaluation.scored import Scored

from ..support.records import FIXTURES, TICKET
from ..support.tickets import QUICK, tickets

TEXTS = list(tickets(30, 300).text)


def reasons(predict, question, texts=TEXTS, name="q"):
    found = predict([{"state": text, "questions": {name: question}} for text in texts])
    return [each["answers"][name]["review_reason"] for each in found]


@pytest.mark.filterwarnings("ignore:The model was not trained")
def test_a_threshold_belongs_to_what_is_asked(router):
    predict = Predictor.from_pretrained(router)
    angry, team = predict.questions["angry"], predict.questions["team"]
    own = reasons(predict, angry, name="angry")
    assert own.count(None) > 20 and reasons(predict, angry, name="other") == own
    assert set(reasons(predict, {**angry, "instructions": "Calm?"}, name="angry")) == {"uncalibrated"}
    assert reasons(predict, {**team, "criteria": list(team["criteria"])[::-1]}) == reasons(predict, team)
    assert set(reasons(predict, {**team, "criteria": list(team["criteria"])[:2]}, name="team")) == {"uncalibrated"}


@pytest.mark.filterwarnings("ignore:Not everything fits")
def test_empty_cut_and_long_states_need_review(router, trained):
    predict = Predictor.from_pretrained(router, max_state=200)
    for state, reason in [("", "empty"), (" \u200b\n", "empty"), ({"a": None}, "empty"), (TEXTS[0] * 90, "cut")]:
        for response in (predict({"state": state}), *predict([{"state": state}])):
            assert {(each["needs_review"], each["review_reason"]) for each in response["answers"].values()} == {
                (True, reason)
            }
            assert response.get("cut", False) == (reason == "cut")
    assert predict(TEXTS[0] * 7)["answers"]["team"]["review_reason"] == "unfamiliar"
    assert Predictor.from_pretrained(trained, max_state=4)(TEXTS[0])["answers"]["team"]["review_reason"] == "cut"
    frame = predict(pd.DataFrame({"text": [*TEXTS, " "]}))
    assert frame.team_needs_review.mean() < 0.3 and frame.team_review_reason[30] == "empty"


@pytest.mark.filterwarnings("ignore:Not everything fits")
def test_a_cut_is_vouched_for_only_if_it_was_measured(router):
    predict = Predictor.from_pretrained(router, max_state=9)
    assert {each["answers"]["angry"]["review_reason"] for each in predict(TEXTS)} == {"cut"}
    processors.calibrate(predict, tickets(120, 3000))
    assert sum(each["cut"] and not each["answers"]["angry"]["needs_review"] for each in predict(TEXTS)) > 20
    predict.processor.settings = type(predict.processor.settings)(
        **{**vars(predict.processor.settings), "max_state": 8}
    )
    assert {each["answers"]["angry"]["review_reason"] for each in predict(TEXTS)} == {"cut"}


def simulated(rng, count, copies, unit):
    confidence = np.repeat(0.5 + rng.beta(4, 0.5, count) / 2, copies).clip(max=1 - 1e-9)
    right, number = np.repeat(rng.random(count), copies) < confidence, np.arange(count * copies)
    tags = {"key": number * 0, "question": number * 0, "copy": number, "group": number, unit: number // copies}
    tags["state"] = np.fromiter([State()] * len(number), "O")
    log_probs, gold = np.log(np.stack([confidence, 1 - confidence], 1)), np.stack([right, ~right], 1) * 1.0
    return Scored(
        log_probs.ravel(),
        gold.ravel(),
        np.full(len(number), 2),
        number * 0,
        number,
        tags,
        np.tile(["a", "b"], len(number)),
    )


@pytest.mark.parametrize("unit", ["copy", "group"])
def test_copies_do_not_weaken_the_guarantee(unit):
    rng = np.random.default_rng(0)
    population = np.sort(0.5 + rng.beta(4, 0.5, 200_000) / 2)
    found = [fit_policy(Policy(), simulated(rng, 300, 5, unit), 0.03).thresholds["questions"][0] for _ in range(150)]
    errors = [1 - population[population >= each].mean() for each in found if each]
    assert len(errors) > 50 and sum(error > 0.03 for error in errors) <= 0.05 * len(found)


def test_training_rows_do_not_calibrate(router):
    predict, trained_on = Predictor.from_pretrained(router), tickets(200)
    trained_on["text"] = trained_on.text.str.upper() + "  "
    before = predict.policy
    with pytest.warns(JevWarning, match="trained on 200 of the 200"), pytest.warns(JevWarning, match="not calibrated"):
        processors.calibrate(predict, trained_on)
    assert predict.policy is before
    with pytest.warns(JevWarning, match="trained on 200 of the 260"):
        assert processors.calibrate(predict, pd.concat([trained_on, tickets(60, 3000)])).after["questions"] == 120
    assert not any(b"furious" in path.read_bytes() for path in router.glob("jev_*"))


def test_calibrating_one_question_leaves_the_other(router, tmp_path):
    model = shutil.copytree(router, tmp_path / "model")
    before, noisy = Predictor.from_pretrained(model), tickets(150, 3000).drop(columns="angry")
    noisy.loc[:5, "team"] = "f1"
    found = processors.calibrate(model, noisy)
    after = Predictor.from_pretrained(model)
    assert found.temperatures["noul"] != before.policy.temperatures["noul"]
    assert found.thresholds["questions"]["angry"] == before.policy.thresholds["questions"]["angry"] > 0
    for one, other in zip(before(TEXTS), after(TEXTS)):
        assert (
            one["answers"]["angry"] == other["answers"]["angry"] and one["answers"]["team"] != other["answers"]["team"]
        )


def test_a_new_head_drops_the_calibration(router, tmp_path):
    predict = Predictor.from_pretrained(router)
    records = jev_dataset.from_table(tickets(30), **QUICK["questions"])
    with pytest.warns(JevWarning, match="thresholds were dropped"):
        processors.fit_head(predict.model, predict.processor, predict.processor.encode_dataset(records))
    predict.save_pretrained(tmp_path)
    loaded = Predictor.from_pretrained(tmp_path)
    assert not loaded.policy.temperatures and loaded(TEXTS[0])["answers"]["team"]["review_reason"] == "uncalibrated"


@pytest.mark.parametrize("rows", [16, 40])
def test_a_tiny_table_is_not_calibrated(rows, backbone, tmp_path, capsys):
    run = processors.train(tickets(rows), backbone, tmp_path, **QUICK)
    assert not run.predictor.policy.temperatures and "not calibrated" in capsys.readouterr().err
    assert len(run.predictor.trained_on) == rows
    with pytest.warns(JevWarning, match="not calibrated"):
        processors.calibrate(tmp_path, tickets(5, 3000))
    assert not Predictor.from_pretrained(tmp_path).policy.temperatures


def test_cross_validation_holds_each_text_out(backbone, tmp_path):
    """Labels are random, so only a leak between the copies of a text could beat chance."""
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefgh "), 30)) for _ in range(30)]
    frame = pd.DataFrame({"text": texts, "team": rng.choice(list("xyz"), 30), "angry": rng.random(30) < 0.5})
    run = processors.train(pd.concat([frame] * 4), backbone, tmp_path, **QUICK)
    assert run.evaluation.summary["records"] == 120 and run.evaluation.accuracy < 0.6
    assert processors.evaluate(run.predictor, frame, resamples=0).accuracy > 0.9
    assert set(run.predictor.policy.thresholds["questions"].values()) == {None}


def test_evaluate_reports_the_stored_policy_first(router):
    frame = tickets(90, 3000)
    frame.loc[:29, "team"] = "f1"
    found, given = processors.evaluate(router, frame, resamples=0), Predictor.from_pretrained(router)(frame)
    automated, deployed = (
        given[~given.team_predicted_needs_review],
        found.to_dict()["by"]["question"]["team"]["deployed"],
    )
    assert deployed["coverage"] == len(automated) / 90 > 0.5
    assert deployed["error"] == (automated.team != automated.team_predicted).mean() > 0.1
    assert next(iter(found.to_dict())) == "deployed" and repr(found).startswith("As deployed")


def test_questions_that_come_once_share_a_threshold(trained):
    def own(number):
        question = {"type": "noul", "instructions": "Is the customer angry?" + " " * (number % 3) + "?" * (number // 3)}
        return {"state": f"I am furious. {number}", "questions": {"q": {**question, "label": True}}}

    predict = Predictor.from_pretrained(trained)
    with pytest.warns(JevWarning):
        found = processors.calibrate(predict, list(map(own, range(40))), error_rate=1)
        assert list(found.thresholds["questions"]) == ["(any noul)"]
        assert predict(own(40))["answers"]["q"]["review_reason"] != "uncalibrated"
        assert predict(TEXTS[0])["answers"]["team"]["review_reason"] == "uncalibrated"


@pytest.mark.filterwarnings("ignore:The model was not trained")
def test_an_older_models_thresholds_find_their_questions(tmp_path):
    model = shutil.copytree(FIXTURES / "v1" / "model", tmp_path / "model")
    thresholds = {"error_rate": 0.05, "questions": {"angry": 0.5}}
    (model / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | {"thresholds": thresholds})
    )
    with pytest.warns(JevWarning, match="Calibrate it again"):
        assert Predictor.from_pretrained(model)(TICKET)["answers"]["angry"]["needs_review"]
    known = {"format_version": 1, "questions": {"angry": TICKET["questions"]["angry"]}, "table": None, "wordings": None}
    (model / "jev_questions.json").write_text(json.dumps(known))
    answers = Predictor.from_pretrained(model)(TICKET)["answers"]
    assert (answers["angry"]["review_reason"], answers["team"]["review_reason"]) == (None, "uncalibrated")


def test_a_saved_predictor_keeps_every_file(router, tmp_path):
    predict = Predictor.from_pretrained(router)
    found = processors.calibrate(predict, tickets(60, 3000))
    predict.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in router.iterdir()}
    assert json.loads(Path(tmp_path, "jev_run.json").read_text())["temperatures"] == found.temperatures
    assert Predictor.from_pretrained(tmp_path)(TEXTS) == [{**each, "model": tmp_path.name} for each in predict(TEXTS)]


def test_a_single_request_warns_of_new_wording(router):
    with pytest.warns(JevWarning, match="not trained on the question 'angry' with this wording"):
        Predictor.from_pretrained(router)(
            {"state": "Hi", "questions": {"angry": {"type": "noul", "instructions": "Calm?"}}}
        )


def test_rounding_between_tied_levels_does_not_move_a_scores_confidence():
    record = {"state": "It is late.", "questions": {"q": {"type": "score", "criteria": ["a", "b", "b", "c"]}}}
    (question,) = RecordParser()(record).questions
    first, second = (to_answer(question, [0.05, 0.4 + error, 0.4 - error, 0.15]) for error in (1e-8, -1e-8))
    assert first["confidence"] == pytest.approx(0.25) == second["confidence"]
