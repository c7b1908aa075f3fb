"""From what a function was given as its `model` to a `Predictor`."""

import os

from jev_dataset.io.outputs import PathLike
from jev_dataset.tables.asking import DefaultQuestions

from ..artifacts.folder import read_questions
from ..backbones.kinds import OURS, kind_of
from ..options import Hub, Opening
from ..predictor import Predictor

Model = PathLike | Predictor


def open_model(model: Model, opening: Opening) -> Predictor:
    """Return the predictor for a folder or a Hub id, or the given one."""
    if not isinstance(model, Predictor):
        keywords = {**opening.loading.keywords(), **opening.encoding}
        return Predictor.from_pretrained(model, opening.device, opening.token_budget, **keywords)
    if unused := opening.changes():
        raise ValueError(f"{', '.join(unused)} cannot apply to a Predictor that is already loaded")
    return model.with_budget(opening.token_budget) if opening.token_budget else model


def defaults_of(model: Model, hub: Hub) -> DefaultQuestions:
    """Return a model's questions and table settings, without loading its weights."""
    if isinstance(model, Predictor):
        return model.question_set.defaults
    return read_questions(model, hub).defaults if kind_of(model, hub) in OURS else DefaultQuestions()


def path_of(model: Model | None) -> str | None:
    """Return where a model's files are, or None for a predictor in memory."""
    return None if model is None or isinstance(model, Predictor) else os.fspath(model)
