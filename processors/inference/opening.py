"""From what a function was given as its `model` to a `Predictor`."""

import os
from typing import Any

from jev_dataset.io.outputs import PathLike
from jev_dataset.tables.asking import DefaultQuestions

from ..backbones.files import LIMITS, LOADING, OF_BACKBONE, hub_options
from ..backbones.kinds import OURS, kind_of
from ..encoding.questions import QuestionSet
from .predictor import Predictor

Model = PathLike | Predictor


def open_model(
    model: Model, *, device: str | None = None, token_budget: int | None = None, **options: Any
) -> Predictor:
    """The predictor for a folder or a Hub id. These are keywords of every function that takes a `model`."""
    if unknown := options.keys() - {*LIMITS, *LOADING, *OF_BACKBONE}:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value or value == ""}
    if not isinstance(model, Predictor):
        return Predictor.from_pretrained(model, device, token_budget, **given)
    if unused := sorted({*given, *["device"] * bool(device)} - {"token"}):
        raise ValueError(f"{', '.join(unused)} cannot apply to a Predictor that is already loaded")
    return model.with_budget(token_budget) if token_budget else model


def defaults_of(model: Model, **options: Any) -> DefaultQuestions:
    """A model's questions and table settings, without loading its weights."""
    if isinstance(model, Predictor):
        return model.question_set.defaults
    is_model = kind_of(model, **options) in OURS
    return QuestionSet.read(model, **hub_options(**options)).defaults if is_model else DefaultQuestions()


def path_of(model: Model | None) -> str | None:
    """Where a model's files are; None for a predictor in memory."""
    return None if model is None or isinstance(model, Predictor) else os.fspath(model)
