"""`calibrate`: temperature scaling, and the thresholds that go with it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from jev_dataset.display.results import Block, Line, Result, Table, paragraph
from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike, check_new_folder, staged_folder
from jev_dataset.keywords import checks_keywords
from jev_dataset.reader import Data, Purpose, Reader
from jev_dataset.records.questions import KINDS

from ..artifacts.frequencies import count_own_labels
from ..artifacts.questions import QuestionSet
from ..backbones.kinds import OURS, PROCESSOR_FILE, kind_of
from ..inference.opening import defaults_of, path_of
from ..options import AnsweringOptions, Hub, ModelArguments
from ..policy.policy import Policy, Thresholds, is_temperature
from ..policy.thresholds import check_error_rate
from ..predictor import Model, Predictor
from .card import recalibrated, store_calibration
from .fitting import fit_policy, is_enough, too_little, unseen
from .metrics import Metrics, Outcomes
from .scored import Scored
from .scoring import score_model
from .unlabelled import OffTopic, against, best_rate, in_words, off_topic_answers
from .wording import stored_thresholds

_ENOUGH = 30  # answers to tell a model from chance


def warn_of_collapse(scored: Scored, baseline: Scored, predictor: Predictor | None) -> None:
    """Warn if the answers are no better than guesses, or if their NLL is not even 1% below the label frequencies'."""
    advice = f" Try more training, {predictor.scorer.poor_advice}." if predictor else ""
    chance = 1 / scored.counts
    hits = Outcomes(scored).correct.sum()
    is_chance = len(scored) >= _ENOUGH and hits <= chance.sum() + 2 * np.sqrt((chance * (1 - chance)).sum())
    rates = f"it is right {hits / len(scored):.1%} of the time, and a guess {chance.mean():.1%}"
    guesses = f"The model is no better than chance: {rates}. "
    has_collapsed = Outcomes(scored).nll.sum() > 0.99 * Outcomes(baseline).nll.sum()
    # An uncalibrated model can have a poor NLL and still be right far more often.
    has_collapsed &= hits <= (usual := Outcomes(baseline).correct.sum()) + 2 * np.sqrt(usual)
    collapse = "The model has collapsed to the label frequencies: its answers tell no more than the baseline's."
    if is_chance or has_collapsed:
        warn((guesses * bool(is_chance) + collapse * bool(has_collapsed)).strip() + advice)


@dataclass(repr=False)
class Calibration(Result):
    """The fitted temperatures, and the metrics on the fitting data. `stored_in` is None for a model in memory."""

    temperatures: dict[str, float]
    before: Metrics
    after: Metrics
    stored_in: str | None
    thresholds: Thresholds | None = None
    _policy: Policy | None = None  # None if there was too little data to store one
    off_topic: OffTopic | None = None

    def to_dict(self) -> dict[str, Any]:
        content = {"temperatures": self.temperatures, "before": self.before, "after": self.after}
        return {**content, "thresholds": self.thresholds, "off_topic": self.off_topic}

    def _blocks(self) -> Iterator[Block]:
        stages = {"before": self.before, "after": self.after}
        rows = [
            (stage, metrics["accuracy"], metrics["nll"], metrics["brier"], metrics["ece"])
            for stage, metrics in stages.items()
        ]
        yield Table(f"On {self.after['questions']:,} questions", ["", "accuracy", "NLL", "Brier", "ECE"], rows)
        listed = ", ".join(f"{kind} {value:.3f}" for kind, value in self.temperatures.items())
        if self._policy:
            yield Line(f"Stored the temperatures {listed} in {self.stored_in or 'the predictor'}")
        if self._policy and self.thresholds:
            yield paragraph(stored_thresholds(self._policy))
        if self.off_topic:
            yield paragraph(in_words(self.off_topic))


@checks_keywords
def calibrate(
    model: Model,
    data: Data,
    *,
    by_type: bool = False,
    error_rate: float | None = None,
    unfamiliar_rate: float | None = None,
    off_topic: Data | None = None,
    output: PathLike | None = None,
    split: str | None = None,
    **options: Unpack[AnsweringOptions],
) -> Calibration:
    """Fit a temperature on held-out data, and store it in the model's folder, or in the given `Predictor`.

    Args:
        by_type: Fit one temperature for each question type.
        error_rate: Also store each question's safe threshold at this rate. A model that has thresholds keeps its rate.
        unfamiliar_rate: The share of ordinary states that may go to review as unfamiliar. At first it is 0.05.
        off_topic: Texts that fit none of the options. Without `unfamiliar_rate`, they choose it.
        output: A new folder for a calibrated copy, with the same weights. An untrained backbone needs one.
        split: By default the only one, or validation.
        options: For reading the data, and for loading the model.

    >>> found = processors.calibrate(processors.Predictor.from_pretrained(model), "data", by_type=True)
    >>> list(found.temperatures)
    ['choice', 'score', 'noul']
    """
    folder = None if output else path_of(model)
    if not output and folder is None and not isinstance(model, Predictor):
        raise ValueError(f"a list of models has no folder to keep a calibration in; give {setting('output')}")
    if folder is not None and not os.path.isdir(folder):
        raise FileNotFoundError(f"{folder}: no such folder; for a model on the Hub, give {setting('output')}")
    if folder is not None and kind_of(folder) not in OURS:
        advice = f"give {setting('output')} for a calibrated copy, or `train` with {setting('freeze_backbone')}"
        raise FileNotFoundError(f"{folder} has no {PROCESSOR_FILE}, so it is not a decision model; {advice}")
    if output:
        check_new_folder(output)
    check_error_rate(error_rate or 0)
    check_error_rate(unfamiliar_rate or 0, "unfamiliar_rate")
    reader = Reader.of(data, split, options, Purpose(defaults_of(model, Hub.of(options)), unknown_labels="note"))
    records = reader.stored(reader.choose("validation"))
    if reader.split == "test":
        warn("Fitting on the test split makes its figures too good.")
    predictor = Predictor.open(model, ModelArguments.of(options))
    with reader.locating():
        scored, baseline = score_model(predictor, records, count_own_labels(records))
    old = predictor.policy
    held_out = unseen(scored, predictor.trained_on, reader.name)
    usable = {kind: value for kind, value in old.temperatures.items() if is_temperature(value)}
    before = Outcomes((held_out or scored).tempered(Policy(usable))).summary()
    if not is_enough(held_out):
        if output:
            raise ValueError(too_little(held_out))
        warn(too_little(held_out))
        return Calibration(dict.fromkeys(KINDS, 1.0) | usable, before, before, None, old.thresholds)
    rate = old.error_rate if error_rate is None else error_rate
    others = None if off_topic is None else off_topic_answers(predictor, off_topic, "validation", options)
    if unfamiliar_rate is None and others:
        unfamiliar_rate = best_rate(held_out, others)
    if (others or unfamiliar_rate) and not old.familiarity:
        warn("This model keeps no centroids of its training states, so it cannot tell what is unfamiliar.")
    policy = fit_policy(old, held_out, rate, unfamiliar_rate, by_type)
    warn_of_collapse(scored.tempered(policy), baseline, predictor)
    if folder is not None:
        store_calibration(Path(folder), predictor, policy)
    predictor.policy = policy
    predictor.documents |= recalibrated(predictor.documents, policy)
    if output:
        if predictor.questions is None:
            predictor.question_set = QuestionSet(QuestionSet.of([records], reader.settled).defaults)
        with staged_folder(output) as staged:
            predictor.save_pretrained(staged)
    after = Outcomes(held_out.tempered(policy)).summary()
    stored_in = os.fspath(output) if output else folder
    caught = against(policy, held_out, others) if others else None
    return Calibration(policy.temperatures, before, after, stored_in, policy.thresholds, policy, caught)
