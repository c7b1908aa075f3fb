"""From what a function was given as its `model` to a `Predictor`."""

import os
from typing import Any

import torch

from jev_dataset.io.outputs import PathLike
from jev_dataset.io.sources import Token
from jev_dataset.tables.asking import Known

from ..backbones.files import hub_options
from .predictor import LIMITS, Predictor
from .questions import Memory

Model = PathLike | Predictor


def open_model(
    model: Model,
    *,
    device: str | None = None,
    token_budget: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool | None = None,
    dtype: str | torch.dtype | None = None,
    attn_implementation: str | None = None,
    token: Token = None,
    as_encoder: bool = False,
    **limits: int | str,
) -> Predictor:
    """The predictor for a folder or a Hub id. These are keywords of every function that takes a `model`."""
    loading = {"revision": revision, "trust_remote_code": trust_remote_code, "dtype": dtype, "token": token}
    if unknown := limits.keys() - set(LIMITS):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = {
        name: value
        for name, value in {
            **loading,
            **limits,
            "attn_implementation": attn_implementation,
            "as_encoder": as_encoder,
        }.items()
        if value
    }
    if not isinstance(model, Predictor):
        return Predictor.from_pretrained(model, device, token_budget, **given)
    if unused := sorted({*given, *["device"] * bool(device)} - {"token"}):
        raise ValueError(f"{', '.join(unused)} cannot apply to a Predictor that is already loaded")
    if not token_budget:
        return model
    other = Predictor(model.model, model.processor, token_budget)
    other.memory = model.memory
    return other


def known_to(model: Model, **options: Any) -> Known:
    """A model's questions and table settings, without loading its weights."""
    if isinstance(model, Predictor):
        return model.memory.known
    is_model = "://" not in os.fspath(model) and not os.path.isfile(model)
    return Memory.read(model, **hub_options(**options)).known if is_model else Known()


def path_of(model: Model | None) -> str | None:
    """Where a model's files are; None for a predictor in memory."""
    return None if model is None or isinstance(model, Predictor) else os.fspath(model)
