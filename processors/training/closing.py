"""The end of a run: puts the model in place, then calibrates and scores it as saved, which is how it is served."""

import gc
import math
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from safetensors import safe_open
from scipy.special import ndtri, stdtrit

from jev_dataset.display import note
from jev_dataset.errors import JevError, JevWarning, warn
from jev_dataset.example import example_records
from jev_dataset.records.questions import KINDS

from ..artifacts.folder import CARD, RUN_FILE, move_in, read_documents, read_trained_on, write_files
from ..artifacts.frequencies import Frequencies
from ..artifacts.policy import Policy
from ..artifacts.states import Familiarity, TrainedOn
from ..backbones import Kind, UnsupportedBackbone, kind_of
from ..evaluation.calibration import HeldOutMean, RunRecord, store_calibration, store_run, warn_of_collapse
from ..evaluation.evaluate import Evaluation
from ..evaluation.fitting import (
    count_states,
    cross_fitted,
    fit_policy,
    too_little,
    warn_of_partial_record,
)
from ..evaluation.metrics import Outcomes
from ..evaluation.scored import Scored, members_of, question_titles
from ..evaluation.scoring import logits_of, score_logits, score_model
from ..evaluation.summary import Intervals, SourceMean, Summary, SummaryOptions, mean_over_sources, summarise
from ..options import ModelArguments
from ..predictor import Predictor
from ..preparing import TINY
from ..scorers.base import Logits, own_layout
from .balancing import fit_offsets
from .data import RunData
from .folder import STAGING
from .recipe import Recipe
from .result import EXAMPLE_MESSAGE, Run

_UPPER_QUANTILE = 0.975
_ABSURD = 1e8  # no working model has a weight this large
_TABLE_RATE = 0.05
CROSS_VALIDATED = "cross-validated train"
Answers = tuple[Scored, Scored]  # a model's before any temperature, and the baseline's


def untrained_backbone(recipe: Recipe, record: RunRecord, answers_in_layout: bool) -> Predictor | None:
    """Open the backbone in the layout in which it answers best as it is, if it can answer at all."""
    kind = Kind.UNKNOWN if recipe.init_from or recipe.backbone == TINY else kind_of(recipe.start, recipe.hub)
    if kind not in (Kind.SENTENCE_ENCODER, Kind.LANGUAGE_MODEL):
        return None
    trained: dict[str, Any] = dict(record["processor"])
    layout = own_layout(recipe.start, kind, ModelArguments(recipe.loading))
    if layout is None and answers_in_layout:
        layout = trained["option_layout"]
    if layout is None:
        return None
    settings = trained if layout == trained["option_layout"] else {"on_overflow": trained["on_overflow"]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JevWarning)  # that it is untrained
        keywords = {**recipe.loading.keywords(), **settings, "option_layout": layout}
        try:
            return Predictor.from_pretrained(recipe.start, str(recipe.arguments.device), **keywords)
        except UnsupportedBackbone:
            return None


def held_out_records(data: RunData) -> Dataset | None:
    """Return the validation records whose source has no training record. A stream is not read through for that."""
    validation = data.records("validation")
    if validation is None or data.recipe.streaming or (training := data.records("train")) is None:
        return None
    known = set(training.unique("source"))
    sources = validation.with_format("arrow")["source"][:].to_pylist()
    rows = np.flatnonzero([source is not None and source not in known for source in sources])
    return validation.select(rows) if len(rows) else None


def _intervals(scored: Scored, mean: SourceMean) -> Intervals:
    """Return Wilson's 95% interval for the accuracy, and Student's for the NLL unless there is only one record.

    A source may have one record, which resampling would take for certain. A mean over sources is about as sure as a
    plain mean over `size` records.
    """
    counts = np.array([len(set(scored.records[members])) for members in members_of(scored.tags["source"]).values()])
    size = float(len(counts) ** 2 / (1 / counts).sum())
    accuracy = mean["accuracy"]
    pull = float(ndtri(_UPPER_QUANTILE)) ** 2 / size
    centre = (accuracy + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4) / (1 + pull)
    intervals = {"accuracy": [max(0.0, centre - reach), min(1.0, centre + reach)]}
    if counts.sum() > 1:
        reach = float(stdtrit(counts.sum() - 1, _UPPER_QUANTILE) * Outcomes(scored).nll.std(ddof=1)) / math.sqrt(size)
        intervals["nll"] = [max(0.0, mean["nll"] - reach), mean["nll"] + reach]
    return intervals


def held_out_mean(predictor: Predictor | None, records: Dataset) -> HeldOutMean | None:
    """Return a model's figures before any temperature, or None if there is no model or it cannot be scored."""
    if predictor is None:
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JevWarning)  # the closing evaluation gives those that matter
            scored = score_model(predictor, records, Frequencies(), "Scoring held-out sources")[0]
    except JevError as error:
        warn(f"The model was not compared with its backbone on the held-out sources: {error}")
        return None
    mean = mean_over_sources(scored)
    return {**mean, "intervals": _intervals(scored, mean)}


@dataclass(frozen=True)
class Fitted:
    """What a plan has learnt before `Trainer`, for the end of the run.

    Attributes:
        familiarity: That of the training states, if the plan had their vectors and the encoder has not changed since.
        out_of_fold: The training records' logits, if the plan cross-validated them.
        characters: Without a familiarity, how much training text is read again to learn one. It is 0 if that cannot be.
    """

    familiarity: Familiarity | None = None
    out_of_fold: Logits | None = None
    characters: int = 60_000


class Assessment(NamedTuple):
    """A model's policy, its Brier score on validation, and its answers under that policy on `split`."""

    policy: Policy
    brier: float
    split: str | None
    answers: Answers | None
    held_out: Scored | None


def has_diverged(folder: Path) -> bool:
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors = map(file.get_tensor, file.keys())
            if not all(bool((tensor.abs() < _ABSURD).all()) for tensor in tensors if tensor.is_floating_point()):
                return True
    return False


def _answers(predictor: Predictor, data: RunData, split: str, frequencies: Frequencies) -> Answers | None:
    if (records := data.records(split)) is None:
        return None
    try:
        scored, baseline = score_model(predictor, records, frequencies, f"Scoring {split}")
    except JevError as error:  # the model is trained; a fault in held-out data must not cost it
        warn(f"The {split} split was not scored: {error}")
        return None
    sources = scored.tags["source"]
    scored.tags["source"] = np.where(sources == "", data.source_names(split)[scored.records], sources)
    scored.tags["question"] = question_titles(scored)
    return scored, baseline


def _unseen(answers: Answers | None, trained_on: TrainedOn, split: str) -> Answers | None:
    """Leave out the states that are in the training data too, and say how many they are."""
    if answers is None:
        return None
    scored, baseline = answers
    is_seen = trained_on.holds(scored.tags["copy"])
    if is_seen.any():
        warn(f"The {split} split shares {count_states(scored, is_seen)} with the training data, so they are left out.")
    return None if is_seen.all() else (scored.select(~is_seen), baseline.select(~is_seen))


def _tagged(answers: Answers, tunes: bool) -> Scored:
    """Mark whether these answers may choose the temperature."""
    scored = answers[0]
    return replace(scored, tags={**scored.tags, "tunes": np.full(len(scored), tunes)})


def _score(predictor: Predictor, recipe: Recipe, data: RunData, frequencies: Frequencies, fitted: Fitted) -> Assessment:
    """Calibrate and score one model.

    The temperature comes from the validation split. Thresholds also use the test rows of a table that we split.
    """
    states = [] if fitted.familiarity or not fitted.characters else data.some_states(fitted.characters)
    unfitted = Policy(
        familiarity=Familiarity.fit(predictor.scorer.state_vectors(states)) if states else fitted.familiarity
    )
    predictor.policy = unfitted
    if recipe.class_weight and len(predictor.trained_on):
        validation = None if fitted.out_of_fold else data.records("validation")
        parts = logits_of(predictor, validation, "Scoring validation") if validation else [fitted.out_of_fold]
        predictor.policy = unfitted = replace(unfitted, offsets=fit_offsets(frequencies, list(filter(None, parts))))
    by_split = {}
    if fitted.out_of_fold:
        by_split[CROSS_VALIDATED] = score_logits([fitted.out_of_fold.with_offsets(unfitted.offsets)], frequencies)
    for split in dict.fromkeys(["validation", recipe.eval_split or "test"]):
        if answers := _unseen(_answers(predictor, data, split, frequencies), predictor.trained_on, split):
            by_split[split] = answers
    tuning = by_split.get(CROSS_VALIDATED) or by_split.get("validation")
    held_out = _tagged(tuning, True) if tuning else None
    if (
        held_out
        and not fitted.out_of_fold
        and "test" in by_split
        and all(source.is_one_table for source in data.sources)
    ):
        held_out = Scored.join([held_out, _tagged(by_split["test"], False)])
    rate = _TABLE_RATE if recipe.error_rate is None and data.table else recipe.error_rate

    fit = partial(fit_policy, unfitted, error_rate=rate, unfamiliar_rate=recipe.unfamiliar_rate)
    policy = fit(held_out) if held_out else unfitted
    brier = float(Outcomes(tuning[0].tempered(policy)).brier.mean()) if tuning else float("nan")
    if not by_split:
        return Assessment(policy, brier, None, None, held_out)
    if held_out and not predictor.trained_on.is_whole:
        warn_of_partial_record("the validation split")
    split, (scored, baseline) = by_split.popitem()
    decided = cross_fitted(scored, policy, held_out, fit) if held_out else scored.decided(policy)
    return Assessment(policy, brier, split, (decided, baseline), held_out)


def _without_own_texts(summary: Summary, scored: Scored) -> Summary:
    """Leave out of a published summary the options of questions that only one record asks."""
    titles = {
        title
        for title, members in scored.by("question").items()
        if len(set(scored.tags["key"][members])) == 1 < len(set(scored.tags["copy"][members].tolist()))
    }
    questions = {title: group.copy() for title, group in summary["by"]["question"].items()}
    for title in questions.keys() - titles:
        questions[title].pop("options", None)
    unoffered = {title: labels for title, labels in summary["unoffered"].items() if title in titles}
    return {**summary, "unoffered": unoffered, "by": {**summary["by"], "question": questions}}


class Closing(AbstractContextManager["Closing"]):
    """The steps that a plan finishes with. One model is loaded at a time."""

    def __init__(self, folder: Path, recipe: Recipe, data: RunData, record: RunRecord) -> None:
        self.folder = folder
        self.staged = folder / STAGING
        self.record = record
        self._recipe = recipe
        self._data = data
        self._frequencies = data.frequencies()
        self._is_placed = False
        self._on_held_out: HeldOutMean | None = None

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error and self._is_placed:
            warn(
                f"The model is saved in {self.folder}, but scoring it failed. `calibrate` and `evaluate` can try again."
            )

    def place(self, staged: Path) -> None:
        """Put a saved model in the place of whichever is in the run's folder."""
        self.record["questions"] = list(self._data.question_set().defaults.questions or ()) or None
        self._frequencies.save(staged)
        earlier_run = read_documents(self.folder).get(RUN_FILE)  # it tells what an earlier run put in the card
        write_files(staged, {"training_args.bin": None, CARD: None, RUN_FILE: earlier_run})
        move_in(staged, self.folder)
        store_run(self.folder, self.record)
        self._is_placed = True

    def load(self, place: Path, device: str | None = None) -> Predictor:
        gc.collect()
        device = device or str(self._recipe.arguments.device)
        return Predictor.from_pretrained(place, device, **self._recipe.reloading.keywords())

    def score(self, place: Path, fitted: Fitted) -> tuple[Predictor, Assessment]:
        predictor = self.load(place)
        return predictor, _score(predictor, self._recipe, self._data, self._frequencies, fitted)

    def score_backbone(self, answers_in_layout: bool) -> None:
        """Score the untrained backbone on the held-out sources, or else on the closing table's split.

        The latter is only for a backbone that `answers_in_layout`, as it is.
        """
        data = self._data
        held_out = held_out_records(data)
        wanted = (self._recipe.eval_split or "test", "validation") if answers_in_layout else ()
        split = next((name for name in wanted if data.records(name) is not None), None)
        predictor = untrained_backbone(self._recipe, self.record, answers_in_layout) if held_out or split else None
        self._on_held_out = held_out_mean(predictor, held_out) if held_out else None
        if predictor and split and not self._on_held_out:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", JevWarning)  # the trained model's scoring gives those that matter
                answers = _unseen(
                    _answers(predictor, data, split, self._frequencies), read_trained_on(self.folder), split
                )
            self.record["untrained"] = Outcomes(answers[0]).summary() if answers else None

    def run(self, predictor: Predictor, scores: Assessment) -> Run:
        """Store the calibration and the figures of the model that is in place."""
        recipe = self._recipe
        data = self._data
        record = self.record
        if self._on_held_out and (trained := held_out_mean(predictor, held_out_records(data))):
            record["held_out"] = {"untrained": self._on_held_out, "trained": trained}
        run = Run(recipe.arguments.output_dir, predictor, None, record)
        predictor.name = self.folder.resolve().name
        predictor.policy = policy = scores.policy
        record["temperatures"] = policy.temperatures or dict.fromkeys(KINDS if scores.held_out else (), 1.0)
        if not policy.temperatures and (scores.held_out or (data.table and not recipe.init_from)):
            note(too_little(scores.held_out))
        if recipe.error_rate is not None and policy.error_rate is None:
            warn("No thresholds were stored, for want of a labelled validation split that is large enough.")
        if scores.answers and scores.split:
            rate = _TABLE_RATE if recipe.error_rate is None else recipe.error_rate
            summary = summarise(*scores.answers, SummaryOptions(rate, stored_rate=policy.error_rate))
            record["split"] = scores.split
            record["metrics"] = _without_own_texts(summary, scores.answers[0])
            records = data.records("train" if scores.split == CROSS_VALIDATED else scores.split)
            run.evaluation = Evaluation(
                f"{predictor.name} on the {scores.split} split", summary, scores.answers[0], records
            )
            run.evaluation.explainer = predictor if predictor.scorer.can_explain else None
            warn_of_collapse(*scores.answers, predictor)
        if recipe.example:
            run.example = predictor({**example_records()["test"][0], "state": EXAMPLE_MESSAGE})
        store_calibration(self.folder, predictor, policy, record)
        predictor.documents = read_documents(self.folder)
        return run
