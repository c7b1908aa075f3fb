"""The metrics against scikit-learn, SciPy and their definitions."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from jev_dataset.records.questions import Question
from processors.artifacts.policy import Policy, to_answer
from processors.encoding.spans import CHOICE, NOUL, SCORE
from processors.evaluation import summary
from processors.evaluation.fitting import fit_temperatures
from processors.evaluation.metrics import Outcomes
from processors.evaluation.scored import Scored


def sample(kind, options, count=400, sharpness=1.0):
    rng = np.random.default_rng(options)
    logits = rng.normal(size=(count, options)) * 2
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    log_probs = log_softmax(logits * sharpness, 1)
    scored = Scored(
        log_probs.ravel(),
        np.eye(options)[labels].ravel(),
        np.full(count, options),
        np.full(count, kind),
        np.arange(count),
    )
    return scored, np.exp(log_probs), labels


@pytest.mark.parametrize(("kind", "options"), [(CHOICE, 4), (NOUL, 2), (SCORE, 5)])
def test_against_scikit_learn(kind, options):
    scored, probs, labels = sample(kind, options)
    found, predicted, top = Outcomes(scored).summary(), probs.argmax(1), probs.max(1)
    right, said = calibration_curve(predicted == labels, top, n_bins=15)
    sizes = np.histogram(top, 15, (0, 1))[0]
    cumulative = probs.cumsum(1) - np.eye(options)[labels].cumsum(1)
    wanted = {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "nll": metrics.log_loss(labels, probs),
        "brier": metrics.brier_score_loss(labels, probs, scale_by_half=False),
        "ece": np.average(abs(right - said), weights=sizes[sizes > 0]),
        "f1": metrics.f1_score(labels, predicted) if kind == NOUL else None,
        "mae": metrics.mean_absolute_error(labels, probs @ np.arange(options)) if kind == SCORE else None,
        "rps": (cumulative**2).sum(1).mean() / (options - 1) if kind == SCORE else None,
    }
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)


def test_coverage_is_the_most_that_any_threshold_allows():
    _, probs, labels = sample(NOUL, 2)
    probs = probs.round(1).clip(0.01, 0.99)  # many ties
    scored = Scored(
        np.log(probs).ravel(), np.eye(2)[labels].ravel(), np.full(400, 2), np.full(400, NOUL), np.arange(400)
    )
    top, wrong = probs.max(1), probs.argmax(1) != labels
    best = min(threshold for threshold in top if wrong[top >= threshold].mean() <= 0.08)
    found = Outcomes(scored).summary(0.08)
    assert found["coverage"] == pytest.approx((top >= best).mean())
    assert 0 < found["coverage"] < 1


def test_weights_equal_repeating_questions():
    scored = Scored.join([sample(kind, options, 50)[0] for kind, options in ((CHOICE, 3), (NOUL, 2), (SCORE, 4))])
    weights = np.random.default_rng(0).integers(3, size=150)
    assert Outcomes(scored).summary(0.1, weights) == pytest.approx(
        Outcomes(scored.select(np.repeat(np.arange(150), weights))).summary(0.1)
    )


def test_intervals_resample_records_and_pairs_cancel():
    scored = sample(CHOICE, 4)[0]
    copies = scored.select(np.repeat(np.arange(400), 5))
    once, repeated = (
        summary.intervals(Outcomes(each), each.records, 0.05, 300, 0)["accuracy"] for each in (scored, copies)
    )
    accuracy = Outcomes(scored).correct.mean()
    assert repeated == pytest.approx(once)
    assert once[1] - once[0] == pytest.approx(2 * 1.96 * (accuracy * (1 - accuracy) / 400) ** 0.5, rel=0.2)
    difference = summary.paired(
        Outcomes(scored), Outcomes(scored.tempered(Policy({"choice": 5}))), scored.records, 0.05, 100, 0
    )
    assert difference.intervals["accuracy"] == [0, 0]
    assert difference.intervals["nll"][0] < difference.values["nll"] < difference.intervals["nll"][1] < 0


def test_temperatures_minimise_the_nll():
    scored = Scored.join([sample(CHOICE, 4, 2000, 3.0)[0], sample(NOUL, 2, 2000, 0.5)[0]])
    best = minimize_scalar(
        lambda t: Outcomes(scored.tempered(Policy({"choice": t, "noul": t}))).nll.mean(), bounds=(0.1, 9)
    ).x
    assert fit_temperatures(scored) == pytest.approx(dict.fromkeys(["choice", "score", "noul"], best), rel=1e-3)
    assert fit_temperatures(scored, by_type=True) == pytest.approx({"choice": 3, "score": best, "noul": 0.5}, rel=0.1)


def test_answers():
    asked = Question("q", "choice", None, ["0", "1", "2"], ['"low"', '{"a":1}', "2"], None, None, None, None)
    choice, score = (to_answer(asked._replace(type=kind), [0.1, 0.2, 0.7]) for kind in ("choice", "score"))
    assert (choice["choice"], choice["confidence"]) == ("2", pytest.approx((0.7 - 1 / 3) / (2 / 3)))
    assert (score["score"], score["confidence"]) == pytest.approx((1.6, 1 - 0.4 / (2 / 3)))
    assert score["legend"] == {"0": "low", "1": {"a": 1}, "2": "2"}
    for kind in ("choice", "score"):
        assert to_answer(asked._replace(type=kind, options=["0"], descriptions=["1"]), [1.0])["confidence"] == 1


def test_answering_the_raters_shares_is_calibrated():
    gold = np.array([0.6, 0.4, 0.2, 0.8])
    found = Outcomes(Scored(np.log(gold), gold, np.full(2, 2), np.full(2, NOUL), np.arange(2))).summary()
    assert (found["accuracy"], found["ece"], found["ece_majority"]) == pytest.approx((1, 0, 0.3))


def test_a_sample_with_no_mistake_does_not_give_certainty():
    scored = Scored(
        np.log([0.3, 0.7] * 18), np.array([0.0, 1.0] * 18), np.full(18, 2), np.full(18, NOUL), np.arange(18)
    )
    assert Outcomes(scored.tempered(Policy(fit_temperatures(scored)))).confidence == pytest.approx(19 / 20)
