"""Sets a trained model beside its untrained backbone, on the sources that training never saw."""

import math
import warnings
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.special import ndtri, stdtrit

from jev_dataset.errors import JevError, JevWarning, warn

from ..artifacts.frequencies import Frequencies
from ..backbones.errors import UnsupportedBackbone
from ..backbones.kinds import Kind, kind_of
from ..evaluation.bootstrap import Intervals
from ..evaluation.card import HeldOutMean, RunRecord
from ..evaluation.metrics import Outcomes
from ..evaluation.scored import Scored, members_of
from ..evaluation.scoring import score_model
from ..evaluation.summary import SourceMean, mean_over_sources
from ..options import ModelArguments
from ..predictor import Predictor
from ..preparing.choice import TINY
from ..scorers.untrained import own_layout
from .data import RunData
from .recipe import Recipe

_UPPER_QUANTILE = 0.975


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
