"""What can be known of a function's `model` without loading its weights."""

import os

from jev_dataset.tables.asking import DefaultQuestions

from ..artifacts.folder import read_questions
from ..backbones.kinds import OURS, kind_of
from ..options import Hub
from ..predictor import Model, Predictor, split_names


def defaults_of(model: Model, hub: Hub) -> DefaultQuestions:
    """Return a model's questions and table settings. Of several models, they are those of the first that has any."""
    model = split_names(model)
    if isinstance(model, Predictor):
        return model.question_set.defaults
    if isinstance(model, str | os.PathLike):
        return read_questions(model, hub).defaults if kind_of(model, hub) in OURS else DefaultQuestions()
    of_members = (defaults_of(member, hub) for member in model)
    return next((defaults for defaults in of_members if defaults.questions), DefaultQuestions())


def path_of(model: Model | None) -> str | None:
    """Return where a model's files are, or None for a predictor in memory or a list of models."""
    model = model and split_names(model)
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None


def paths_of(model: Model | None) -> list[str]:
    """Return the places of all of a model's files, which no output may overwrite."""
    model = model and split_names(model)
    members = [model] if model is None or isinstance(model, str | os.PathLike | Predictor) else model
    return list(filter(None, map(path_of, members)))
