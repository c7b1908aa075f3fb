"""Loads a torch model with its processor, and picks its scorer. An export needs none of this."""

import os

import torch

from jev_dataset.errors import setting, warn
from jev_dataset.io.outputs import PathLike

from .. import methods
from ..artifacts.folder import Artifacts
from ..backbones.foreign import refuse_foreign
from ..backbones.kinds import Kind
from ..model import PackedDecisionModel
from ..modeling.recording import Recorder
from ..options import ModelArguments
from ..policy.policy import Policy
from ..processor import JevProcessor
from ..tuning.adapters import load_model
from .base import Scorer
from .untrained import own_layout

_AUTOCAST = {None: None, "bfloat16": torch.bfloat16, "float16": torch.float16}


def device_of(device: str | None) -> torch.device:
    try:
        accelerator = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        if accelerator == "cuda" and device in (None, "cuda") and "LOCAL_RANK" in os.environ:
            device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"  # as a launcher assigns it
        return torch.empty(0, device=device or accelerator).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from None


def _untrained_layout(name: str, kind: Kind, model_args: ModelArguments) -> str:
    if layout := own_layout(name, kind, model_args):
        return layout
    refuse_foreign(name, model_args.hub)
    advice = f"to ask a language model as it is, give {setting('option_layout', methods.language_layouts()[0])}"
    raise FileNotFoundError(f"{name} has no {JevProcessor.file_name}, so it is not a decision model; {advice}")


def load_scorer(name: PathLike, kind: Kind, model_args: ModelArguments) -> Scorer:
    """Load a trained model or an untrained backbone onto its device."""
    device = device_of(model_args.device)
    if model_args.autocast not in _AUTOCAST:
        raise ValueError(f"{setting('autocast')} must be bfloat16 or float16, not {model_args.autocast!r}")
    hub = model_args.hub.keywords()
    layout = model_args.encoding.get("option_layout")
    if kind in (Kind.SENTENCE_ENCODER, Kind.LANGUAGE_MODEL):
        layout = layout or _untrained_layout(os.fspath(name), kind, model_args)
        settings = methods.method_of(layout).layout_class(layout).untrained_settings(os.fspath(name), model_args.hub)
        processor = JevProcessor.from_backbone(name, **hub, **settings, **model_args.with_layout(layout).encoding)
        if not processor.layout.zero_shot:
            raise ValueError(f"the {layout} layout has a new head, so it must be trained before it can answer")
        model = PackedDecisionModel.from_backbone(name, processor, **model_args.loading.keywords())
        if temperatures := processor.layout.untrained_temperatures:
            model.recorder = Recorder(Artifacts(Policy(dict(temperatures))))
        warn(f"{name} is untrained, so it answers zero-shot: {processor.layout.zero_shot}.")
    else:
        processor = JevProcessor.from_pretrained(name, **hub, **model_args.with_layout(None).encoding)
        if layout not in (None, processor.option_layout):
            raise ValueError(f"{name} was trained in the {processor.option_layout} layout, and a model keeps that")
        model = load_model(name, processor, model_args.loading)
    model.name_or_path = os.fspath(name)
    model.autocast_dtype = _AUTOCAST[model_args.autocast]
    if model_args.loading.weights.get("device_map") is None:
        model.to(device)
    return processor.method.scorer_class()(model, processor, model_args.token_budget)
