"""Finds the running `Trainer`, which tells a collator, a model and `compute_metrics` nothing of what it is doing."""

import inspect
from collections.abc import Iterator
from types import FrameType

from transformers import Trainer


def _trainer_frames() -> Iterator[FrameType]:
    """Yield the calls of a `Trainer`'s methods that led here, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            yield frame
        frame = frame.f_back


def calling_trainer() -> Trainer | None:
    return next((frame.f_locals["self"] for frame in _trainer_frames()), None)


def is_evaluating() -> bool:
    """Tell whether a `Trainer` is evaluating or predicting. A forked worker sees the stack that started it."""
    return any(frame.f_code.co_name in ("evaluate", "predict", "evaluation_loop") for frame in _trainer_frames())


def resumed_checkpoint() -> str | None:
    """Return the folder that the running `Trainer` has resumed from, if it has."""
    given = (frame.f_locals.get("resume_from_checkpoint") for frame in _trainer_frames())
    return next((str(folder) for folder in given if folder), None)


def search_direction() -> str | None:
    """Return the `direction` of the search for hyperparameters that is running, if one is."""
    searches = (frame for frame in _trainer_frames() if frame.f_code.co_name == "hyperparameter_search")
    return next((frame.f_locals["direction"] for frame in searches), None)
