"""Encoding, training, evaluating and answering. Each name is imported on first use, so importing this is quick."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backbones.errors import UnsupportedBackbone as UnsupportedBackbone
    from .collator import JevCollator as JevCollator
    from .encoding.completion import CompletionProcessor as CompletionProcessor
    from .encoding.stats import TokenStats as TokenStats
    from .evaluation.calibration import calibrate as calibrate
    from .evaluation.evaluate import evaluate as evaluate
    from .evaluation.metrics import compute_metrics as compute_metrics
    from .exporting.export import export as export
    from .inference.predict import predict as predict
    from .inspection.backbone import check_backbone as check_backbone
    from .inspection.lengths import stats as stats
    from .inspection.show import show as show
    from .labelling.label import label as label
    from .methods.pointer.importing import import_checkpoint as import_checkpoint
    from .model import PackedDecisionModel as PackedDecisionModel
    from .modeling.views import by_question as by_question
    from .monitoring.drift import drift as drift
    from .monitoring.renaming import rename as rename
    from .monitoring.review import review as review
    from .packing import pack as pack
    from .predictor import Predictor as Predictor
    from .preparing.folders import encode as encode
    from .processor import JevProcessor as JevProcessor
    from .server.serve import serve as serve
    from .tokenization.byte import ByteTokenizer as ByteTokenizer
    from .tokenization.restricted import RestrictedBPETokenizer as RestrictedBPETokenizer
    from .training.run import train as train
    from .tuning.adapters import add_lora as add_lora
    from .tuning.fitting import fit_head as fit_head

_HOMES = {
    "ByteTokenizer": "tokenization.byte",
    "CompletionProcessor": "encoding.completion",
    "JevCollator": "collator",
    "JevProcessor": "processor",
    "PackedDecisionModel": "model",
    "Predictor": "predictor",
    "RestrictedBPETokenizer": "tokenization.restricted",
    "TokenStats": "encoding.stats",
    "UnsupportedBackbone": "backbones.errors",
    "add_lora": "tuning.adapters",
    "by_question": "modeling.views",
    "calibrate": "evaluation.calibration",
    "check_backbone": "inspection.backbone",
    "compute_metrics": "evaluation.metrics",
    "drift": "monitoring.drift",
    "encode": "preparing.folders",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "fit_head": "tuning.fitting",
    "import_checkpoint": "methods.pointer.importing",
    "label": "labelling.label",
    "pack": "packing",
    "predict": "inference.predict",
    "rename": "monitoring.renaming",
    "review": "monitoring.review",
    "serve": "server.serve",
    "show": "inspection.show",
    "stats": "inspection.lengths",
    "train": "training.run",
}
__all__ = list(_HOMES)


def _register_with_pipeline(*_: object) -> None:
    """Make `pipeline("decision")` know our models. It is experimental, so a change in it must not stop us."""
    with suppress(ImportError, AttributeError, TypeError):
        import_module(".inference.pipeline", __name__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    member = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in ("PackedDecisionModel", "train") or (name == "Predictor" and "torch" in sys.modules):
        _register_with_pipeline()
    elif name == "Predictor":  # which must not import torch for an export
        import_module("wrapt").register_post_import_hook(_register_with_pipeline, "transformers.pipelines")
    return member


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
