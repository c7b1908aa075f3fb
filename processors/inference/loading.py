"""Loads a torch model with its processor, and picks its scorer. An export needs none of this."""

import os

import torch

from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike

from ..backbones.files import refuse_unimported
from ..backbones.kinds import Kind
from ..encoding.jev import JevProcessor
from ..modeling.adapters import load_model
from ..modeling.model import PackedDecisionModel
from ..options import Opening
from .scorers.base import Scorer
from .scorers.cached import CachedScorer
from .scorers.packed import PackedScorer
from .scorers.passages import PassageScorer

_SCORERS = {"similarity": CachedScorer, "passages": PassageScorer}  # by readout; any other is scored as it was trained


def scorer_for(model: PackedDecisionModel, processor: JevProcessor, budget: int | None) -> Scorer:
    return _SCORERS.get(model.config.readout, PackedScorer)(model, processor, budget)


def device_of(device: str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from None


def load(name: PathLike, kind: Kind, opening: Opening) -> tuple[PackedDecisionModel, JevProcessor]:
    """A sentence encoder reads a long state as passages, unless the options say how to cut it."""
    place = device_of(opening.device)
    hub = opening.hub
    layout = opening.encoding.get("option_layout")
    limits = opening.with_layout(None).encoding
    if kind is Kind.SENTENCE_ENCODER or (kind is Kind.LANGUAGE_MODEL and layout):
        layout = layout or ("bi-encoder" if limits.keys() & {"max_state", "truncate"} else "passages")
        processor = JevProcessor.from_backbone(name, **hub.keywords(), **opening.with_layout(layout).encoding)
        if not (caveat := processor.layout.zero_shot):
            raise ValueError(f"the {layout} layout has a new head, so it must be trained before it can answer")
        model = PackedDecisionModel.from_backbone(name, processor, **opening.loading.keywords())
        warn(f"{name} is untrained, so it answers zero-shot: {caveat}.")
    elif kind is Kind.LANGUAGE_MODEL:
        refuse_unimported(name, hub)
        advice = f"to ask a language model as it is, give {setting('option_layout', 'likelihood')}"
        raise FileNotFoundError(f"{name} has no {JevProcessor.file_name}, so it is not a decision model; {advice}")
    else:
        processor = JevProcessor.from_pretrained(name, **hub.keywords(), **limits)
        if layout not in (None, processor.option_layout):
            raise ValueError(f"{name} was trained in the {processor.option_layout} layout, and a model keeps that")
        model = load_model(name, processor, opening.loading)
    model.name_or_path = os.fspath(name)
    return model.to(place), processor
