"""Checks a trained model against its untrained backbone, on the sources that training never saw."""

import os
import shutil
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from jev_dataset.errors import JevError, JevWarning, warn

from .. import methods
from ..artifacts.frequencies import Frequencies
from ..backbones.errors import UnsupportedBackbone
from ..backbones.kinds import Kind, kind_of
from ..evaluation.card import HeldOut, RunRecord
from ..evaluation.scoring import score_model
from ..evaluation.summary import SourceMean, mean_over_sources
from ..options import Opening
from ..predictor import Predictor
from ..preparing.choice import TINY
from ..scorers.untrained import own_layout
from .data import RunData
from .folder import FROZEN
from .recipe import Recipe

FINE_TUNED = "fine-tuned"


def untrained_backbone(recipe: Recipe, record: RunRecord) -> Predictor | None:
    """Open the backbone in the layout in which it answers best as it is, if it can answer at all."""
    kind = Kind.UNKNOWN if recipe.init_from or recipe.backbone == TINY else kind_of(recipe.start, recipe.hub)
    if kind not in (Kind.SENTENCE_ENCODER, Kind.LANGUAGE_MODEL):
        return None
    trained: dict[str, Any] = dict(record["processor"])
    layout = own_layout(recipe.start, kind, Opening(recipe.loading))
    if layout is None and methods.method_of(trained["option_layout"]).plan_class().shows_untrained:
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


def _held_out_records(data: RunData) -> Dataset | None:
    """Return the validation records whose source has no training record. A stream is not read through for that."""
    validation = data.records("validation")
    if validation is None or data.recipe.streaming or (training := data.records("train")) is None:
        return None
    known = set(training.unique("source"))
    sources = validation.with_format("arrow")["source"][:].to_pylist()
    rows = np.flatnonzero([source is not None and source not in known for source in sources])
    return validation.select(rows) if len(rows) else None


def _mean(predictor: Predictor, records: Dataset) -> SourceMean:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JevWarning)  # the closing evaluation gives those that matter
        return mean_over_sources(score_model(predictor, records, Frequencies(), "Scoring held-out sources")[0])


def check_held_out(staged: Path, recipe: Recipe, data: RunData, record: RunRecord) -> None:
    """Note both models' figures. If the backbone is better, stage it, and put the trained model in a folder beside."""
    records = _held_out_records(data)
    if records is None or (backbone := untrained_backbone(recipe, record)) is None:
        return
    try:
        before = _mean(backbone, records)
        del backbone  # one model is loaded at a time
        keywords = recipe.reloading.keywords()
        after = _mean(Predictor.from_pretrained(staged, str(recipe.arguments.device), **keywords), records)
    except JevError as error:
        warn(f"The model was not compared with its backbone on the held-out sources: {error}")
        return
    is_worse = after["accuracy"] < before["accuracy"]
    record["held_out"] = HeldOut(untrained=before, trained=after, kept_untrained=is_worse)
    if is_worse and (backbone := untrained_backbone(recipe, record)):
        folder = Path(recipe.arguments.output_dir)
        for name in (FINE_TUNED, FROZEN):
            shutil.rmtree(folder / name, ignore_errors=True)
        backbone.save_pretrained(folder / FROZEN)
        (staged / "training_args.bin").unlink(missing_ok=True)  # a pickle, with local paths
        os.rename(staged, folder / FINE_TUNED)
        os.rename(folder / FROZEN, staged)
        record["questions"] = None
        record["processor"] = asdict(backbone.processor.settings)
