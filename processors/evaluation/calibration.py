"""`calibrate`: temperature scaling, and the thresholds that go with it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jev_dataset.display.results import Block, Line, Result, Table, paragraph
from jev_dataset.errors import setting, warn
from jev_dataset.reader import Data, Reader
from jev_dataset.records.questions import KINDS

from .. import ragged
from ..backbones.kinds import Kind, kind_of
from ..decisions.policy import Thresholds, is_temperature
from ..decisions.thresholds import Safe, check_error_rate, safe_threshold
from ..encoding.frequencies import count_labels
from ..encoding.jev import JevProcessor
from ..inference.opening import Model, defaults_of, open_model, path_of
from .card import store_calibration
from .metrics import Metrics, Outcomes
from .scored import Scored
from .scoring import score_model
from .wording import stored_thresholds

LOWEST, HIGHEST = 0.05, 20.0


def _fit(scored: Scored) -> float:
    """The NLL is convex in 1/T, so bisection on its slope finds the minimum."""
    logits, gold = scored.log_probs, scored.gold
    if np.ptp(logits - np.repeat(ragged.maxima(logits, scored.counts), scored.counts)) == 0:
        return 1.0
    if (gold[ragged.offsets_of(scored.counts)[:-1] + ragged.argmaxima(logits, scored.counts)] == 1).all():
        # With no mistake to learn from, the minimum is at 0. Keep the doubt that the sample's size leaves.
        doubt = 2 / (len(scored) + 2)
        gold = (1 - doubt) * gold + doubt / np.repeat(scored.counts, scored.counts)
    low, high = LOWEST, HIGHEST
    for _ in range(40):
        middle = (low * high) ** 0.5
        slope = ((np.exp(ragged.log_softmax(logits / middle, scored.counts)) - gold) * logits).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return (low * high) ** 0.5


def fit_temperatures(untempered: Scored, by_type: bool = False) -> dict[str, float]:
    """The temperature of each question type. A type that the data lacks gets the shared one."""
    temperatures = dict.fromkeys(KINDS, _fit(untempered))
    for kind in np.unique(untempered.kinds) if by_type else ():
        temperatures[KINDS[kind]] = _fit(untempered.select(untempered.kinds == kind))
    return temperatures


def fit_thresholds(tempered: Scored, rate: float) -> tuple[Thresholds, dict[str, Safe]]:
    """Each question's threshold, as a model stores them and with their coverage."""
    each = Outcomes(tempered)
    found = {
        name: safe_threshold(each.confidence[at], each.correct[at], rate)
        for name, at in tempered.by("question").items()
    }
    return {"error_rate": rate, "questions": {name: safe.threshold for name, safe in found.items()}}, found


def warn_of_collapse(scored: Scored, baseline: Scored) -> None:
    """Warn if the answers tell no more than the label frequencies do: their NLL is not even 1% lower."""
    if (scored.gold * scored.log_probs).sum() < 0.99 * (baseline.gold * baseline.log_probs).sum():
        warn(
            "The model has collapsed to the label frequencies: its answers tell no more than the baseline's. "
            f"Try more epochs, another learning rate, or {setting('option_layout', 'isolated')}."
        )


@dataclass(repr=False)
class Calibration(Result):
    """The fitted temperatures, and the metrics on the fitting data. `stored_in` is None for a model in memory."""

    temperatures: dict[str, float]
    before: Metrics
    after: Metrics
    stored_in: str | None
    thresholds: Thresholds | None = None
    _safe: dict[str, Safe] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        found = {"temperatures": self.temperatures, "before": self.before, "after": self.after}
        return {**found, "thresholds": self.thresholds}

    def _blocks(self) -> Iterator[Block]:
        stages = {"before": self.before, "after": self.after}
        rows = [(stage, each["accuracy"], each["nll"], each["brier"], each["ece"]) for stage, each in stages.items()]
        yield Table(f"On {self.after['questions']:,} questions", ["", "accuracy", "NLL", "Brier", "ECE"], rows)
        listed = ", ".join(f"{kind} {value:.3f}" for kind, value in self.temperatures.items())
        yield Line(f"Stored the temperatures {listed} in {self.stored_in or 'the predictor'}")
        if self.thresholds:
            yield paragraph(stored_thresholds(self.thresholds["error_rate"], self._safe))


def calibrate(
    model: Model,
    data: Data,
    *,
    by_type: bool = False,
    error_rate: float | None = None,
    split: str | None = None,
    **options: Any,
) -> Calibration:
    """Fit a temperature on held-out data, and store it in the model's folder, or in the given `Predictor`.

    Args:
        by_type: Fit one temperature for each question type.
        error_rate: Also store each question's safe threshold at this rate. A model that has thresholds keeps its rate.
        split: By default the only one, or validation.
        options: For reading the data, and for loading the model.

    >>> found = processors.calibrate(processors.Predictor.from_pretrained(model), "data", by_type=True)
    >>> list(found.temperatures)
    ['choice', 'score', 'noul']
    """
    folder, reader = path_of(model), Reader.taking(data, split, options)
    if folder is not None and not os.path.isdir(folder):
        raise FileNotFoundError(f"{folder}: no such folder; download a model from the Hub before calibrating it")
    if folder is not None and kind_of(folder) is not Kind.DECISION_MODEL:
        advice = f"`train` with {setting('freeze_backbone')} makes a calibrated model from an encoder"
        raise FileNotFoundError(f"{folder} has no {JevProcessor.file_name}, so it is not a decision model; {advice}")
    check_error_rate(error_rate or 0)
    reader.defaults = defaults_of(model, **options)
    records = reader.stored(reader.choose("validation"))
    if reader.split == "test":
        warn("Fitting on the test split makes its figures too good.")
    predictor = open_model(model, **options)
    with reader.locating():
        scored, baseline = score_model(predictor, records, count_labels([records]))
    config, temperatures = predictor.model.config, fit_temperatures(scored, by_type)
    usable = {kind: value for kind, value in config.temperatures.items() if is_temperature(value)}
    before, after = (Outcomes(scored.tempered(each)).summary() for each in (usable, temperatures))
    warn_of_collapse(scored.tempered(temperatures), baseline)
    rate = config.thresholds["error_rate"] if error_rate is None and config.thresholds else error_rate
    thresholds, safe = (None, {}) if rate is None else fit_thresholds(scored.tempered(temperatures), rate)
    if folder is not None:
        store_calibration(Path(folder), config, temperatures, thresholds)
    config.temperatures, config.thresholds = temperatures, thresholds
    return Calibration(temperatures, before, after, folder, thresholds, safe)
