"""The metrics. docs/evaluation.md defines each.

Each is a weighted sum over questions, so a bootstrap sample is just another set of weights.
"""

from collections import Counter
from typing import TypedDict

import numpy as np
from transformers import EvalPrediction

from jev_dataset.errors import setting

from .. import ragged
from ..encoding.batching import read_sources
from ..encoding.spans import NOUL, SCORE
from ..modeling.output import Answers
from ..modeling.recording import best_metric, correct_calling_trainer
from .scored import Scored

Confusion = Counter[tuple[str, str]]  # how often each pair of the right and the given option came up
BINS = 15
METRICS = ("accuracy", "nll", "brier", "ece", "f1", "mae", "rps", "coverage")
HEADINGS = {"nll": "NLL", "brier": "Brier", "ece": "ECE", "f1": "F1", "mae": "MAE", "rps": "RPS"}
_LOG_FLOOR = np.log(1e-15)  # a server's rounded 0 must not make the NLL infinite


class OptionMetrics(TypedDict):
    precision: float
    recall: float
    f1: float
    support: int


def confusions(scored: Scored, expected: np.ndarray, predicted: np.ndarray) -> dict[str, Confusion]:
    """Return each question's confusion counts."""
    by_question: dict[str, Confusion] = {}
    if scored.names is not None:
        starts = ragged.offsets_of(scored.counts)[:-1]
        right = scored.names[starts + expected]
        given = scored.names[starts + predicted]
        for (question, *pair), count in Counter(zip(scored.tags["question"], right, given)).items():
            by_question.setdefault(question, Counter())[pair[0], pair[1]] = count
    return by_question


def by_option(confusion: Confusion) -> dict[str, OptionMetrics]:
    """Return the metrics of each option that was right or was given. A share of nothing counts as 0."""
    right = Counter[str]()
    given = Counter[str]()
    for (one, other), count in confusion.items():
        right[one] += count
        given[other] += count
    return {
        name: {
            "precision": confusion[name, name] / max(1, given[name]),
            "recall": confusion[name, name] / max(1, right[name]),
            "f1": 2 * confusion[name, name] / (right[name] + given[name]),
            "support": right[name],
        }
        for name in sorted(right | given)
    }


def macro_f1(by_question: dict[str, Confusion]) -> float:
    """Return the mean over each question's options, and then over the questions."""
    return float(
        np.mean([np.mean([metrics["f1"] for metrics in by_option(one).values()]) for one in by_question.values()])
    )


class Metrics(TypedDict):
    questions: int
    accuracy: float
    nll: float
    brier: float
    ece: float
    ece_majority: float
    f1: float | None
    mae: float | None
    rps: float | None
    coverage: float


def headline(metrics: Metrics) -> dict[str, float]:
    """Return those of `METRICS` that have a value."""
    return {name: value for name in METRICS if isinstance(value := metrics.get(name), float)}


class Outcomes:
    """How each question of a `Scored` came out."""

    def __init__(self, scored: Scored) -> None:
        counts = scored.counts
        gold = scored.gold
        probs = np.exp(scored.log_probs)
        starts = ragged.offsets_of(counts)[:-1]
        self.kinds = scored.kinds
        self.predicted = ragged.argmaxima(probs, counts)
        self.expected = ragged.argmaxima(gold, counts)
        self.confidence = probs[starts + self.predicted]
        self.agreement = gold[starts + self.predicted]  # with a hard label, 1 or 0
        self.correct = self.agreement == gold[starts + self.expected]
        self.expected = np.where(self.correct, self.predicted, self.expected)  # a tie among raters goes to the answer
        log_probs = np.where(np.isneginf(scored.log_probs), _LOG_FLOOR, scored.log_probs)
        self.nll = -ragged.sums(gold * log_probs, counts)
        self.brier = ragged.sums((probs - gold) ** 2, counts)
        self.level_error = np.abs(ragged.sums((probs - gold) * ragged.ranges(counts * 0, counts), counts))
        # Both distributions of a question sum to 1, so the running difference is back at 0 when the next begins.
        self.ranked = ragged.sums(np.cumsum(probs - gold) ** 2, counts) / np.maximum(counts - 1, 1)
        self.bins = np.clip(np.ceil(self.confidence * BINS).astype(np.int64) - 1, 0, BINS - 1)
        self.by_confidence = np.argsort(-self.confidence, kind="stable")

    def risk_coverage(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for each possible threshold, from the highest: its value, the share at or above it, and their error
        rate.
        """
        order = self.by_confidence[weights[self.by_confidence] > 0]
        thresholds = self.confidence[order]
        taken = np.cumsum(weights[order])
        wrong = np.cumsum(weights[order] * ~self.correct[order])
        last = np.append(thresholds[1:] != thresholds[:-1], True)  # a threshold cannot part equal confidences
        return thresholds[last], taken[last] / taken[-1], (wrong / taken)[last]

    def summary(self, error_rate: float = 0.05, weights: np.ndarray | None = None) -> Metrics:
        """Return every metric, or None where no question is of its type."""
        weight = np.ones(len(self.kinds)) if weights is None else weights

        def mean(values: np.ndarray, among: np.ndarray | bool = True) -> float:
            return float((values * weight * among).sum() / (weight * among).sum())

        def calibration_error(observed: np.ndarray) -> float:
            return float(np.abs(np.bincount(self.bins, weight * (self.confidence - observed))).sum() / weight.sum())

        noul = self.kinds == NOUL
        score = self.kinds == SCORE
        yeses = (weight * noul * (self.predicted + self.expected)).sum()
        hits = (weight * noul * self.predicted * self.expected).sum()
        _, coverage, risk = self.risk_coverage(weight)
        allowed = np.flatnonzero(risk <= error_rate + 1e-12)
        return {
            "questions": int(weight.sum()),
            "accuracy": mean(self.correct),
            "nll": mean(self.nll),
            "brier": mean(self.brier),
            "ece": calibration_error(self.agreement),
            "ece_majority": calibration_error(self.correct),
            "f1": (float(2 * hits / yeses) if yeses else 0.0) if (weight * noul).any() else None,
            "mae": mean(self.level_error, score) if (weight * score).any() else None,
            "rps": mean(self.ranked, score) if (weight * score).any() else None,
            "coverage": float(coverage[allowed[-1]]) if len(allowed) else 0.0,
        }


def compute_metrics(prediction: EvalPrediction) -> dict[str, float]:
    """Give `Trainer` the `accuracy`, `macro_f1`, `nll`, `brier` and `ece` over the labelled `questions`, and count
    those.

    With nouls there is also `f1`, and with scores `mae` and `rps`. If `metric_for_best_model` is one where lower is
    better, `greater_is_better` is put right, with a warning.

    Where `encode_dataset` kept `source`, there are also `source_NAME_accuracy` and `source_NAME_nll`, and their means
    `mean_source_accuracy` and `mean_source_nll`. No metric is weighted.

    Prefer `nll` to `eval_loss`, which is a mean of batch means and so moves with the batch size.

    >>> from transformers import Trainer, TrainingArguments
    >>> predict = processors.Predictor.from_pretrained(model)
    >>> trainer = Trainer(
    ...     predict.model,
    ...     TrainingArguments("out", disable_tqdm=True),
    ...     data_collator=processors.JevCollator(predict.processor),
    ...     compute_metrics=processors.compute_metrics,
    ... )
    >>> trainer.predict(predict.processor.encode_dataset(jev_dataset.load("data"))["test"]).metrics["test_questions"]
    48
    """
    scored = _scored(Answers(prediction)).labelled()
    if not len(scored):
        return {"questions": 0}
    metrics = headline((outcomes := Outcomes(scored)).summary())
    del metrics["coverage"]
    metrics["macro_f1"] = macro_f1(confusions(scored, outcomes.expected, outcomes.predicted))
    if (arguments := correct_calling_trainer()) and (wanted := best_metric(arguments)) in set(METRICS) - set(metrics):
        name = setting("metric_for_best_model")
        raise ValueError(f"{name} cannot be {wanted}: these questions give only {', '.join(metrics)}")
    return {**metrics, **_by_source(scored), "questions": len(scored)}


def _by_source(scored: Scored) -> dict[str, float]:
    """Return each source's accuracy and NLL, and their means. Questions that name no source count as one."""
    if "source" not in scored.tags or (scored.tags["source"] == "").all():
        return {}
    by_source = {name: Outcomes(scored.select(at)).summary() for name, at in scored.by("source").items()}
    metrics: dict[str, float] = {}
    for name, values in {
        "accuracy": {source: summary["accuracy"] for source, summary in by_source.items()},
        "nll": {source: summary["nll"] for source, summary in by_source.items()},
    }.items():
        metrics |= {f"source_{source}_{name}": value for source, value in values.items()}
        metrics[f"mean_source_{name}"] = float(np.mean(list(values.values())))
    return metrics


def _scored(answers: Answers) -> Scored:
    counts = answers.counts
    tags = {"question": answers.of_questions("keys")}
    if "sources" in answers:
        tags["source"] = read_sources(answers.of_rows("source_names"), answers.rows, answers.of_questions("sources"))
    log_probs = ragged.log_softmax(answers.of_options("logits"), counts)
    targets = answers.of_options("targets").astype(np.float64)
    kinds = answers.of_questions("types") if "types" in answers else counts * 0
    return Scored(log_probs, targets, counts, kinds, answers.rows, tags, ragged.ranges(counts * 0, counts))
