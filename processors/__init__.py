"""Encoding, training, evaluating and answering. Each name is imported on first use, so importing this is quick."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backbones.config import UnsupportedBackbone as UnsupportedBackbone
    from .batching.collator import JevCollator as JevCollator
    from .batching.inspection import show as show
    from .batching.packing import pack as pack
    from .encoding.completion import CompletionProcessor as CompletionProcessor
    from .encoding.folders import encode as encode
    from .encoding.jev import JevProcessor as JevProcessor
    from .encoding.lengths import stats as stats
    from .encoding.stats import TokenStats as TokenStats
    from .evaluation.calibration import calibrate as calibrate
    from .evaluation.drift import drift as drift
    from .evaluation.evaluate import evaluate as evaluate
    from .evaluation.metrics import compute_metrics as compute_metrics
    from .evaluation.renaming import rename as rename
    from .evaluation.review import review as review
    from .inference.labelling import label as label
    from .inference.onnx.export import export as export
    from .inference.predict import predict as predict
    from .inference.predictor import Predictor as Predictor
    from .inference.server.serve import serve as serve
    from .modeling.adapters import add_lora as add_lora
    from .modeling.check import check_backbone as check_backbone
    from .modeling.fitting import fit_head as fit_head
    from .modeling.importing import import_checkpoint as import_checkpoint
    from .modeling.model import PackedDecisionModel as PackedDecisionModel
    from .tokenization.byte import ByteTokenizer as ByteTokenizer
    from .tokenization.restricted import RestrictedBPETokenizer as RestrictedBPETokenizer
    from .training.run import train as train

_HOMES = {
    "ByteTokenizer": "tokenization.byte",
    "CompletionProcessor": "encoding.completion",
    "JevCollator": "batching.collator",
    "JevProcessor": "encoding.jev",
    "PackedDecisionModel": "modeling.model",
    "Predictor": "inference.predictor",
    "RestrictedBPETokenizer": "tokenization.restricted",
    "TokenStats": "encoding.stats",
    "UnsupportedBackbone": "backbones.config",
    "add_lora": "modeling.adapters",
    "calibrate": "evaluation.calibration",
    "check_backbone": "modeling.check",
    "compute_metrics": "evaluation.metrics",
    "drift": "evaluation.drift",
    "encode": "encoding.folders",
    "evaluate": "evaluation.evaluate",
    "export": "inference.onnx.export",
    "fit_head": "modeling.fitting",
    "import_checkpoint": "modeling.importing",
    "label": "inference.labelling",
    "pack": "batching.packing",
    "predict": "inference.predict",
    "rename": "evaluation.renaming",
    "review": "evaluation.review",
    "serve": "inference.server.serve",
    "show": "batching.inspection",
    "stats": "encoding.lengths",
    "train": "training.run",
}
__all__ = list(_HOMES)


def _register_with_pipeline(*_: object) -> None:
    """This makes `pipeline("decision")` know our models. It is experimental, so a change in it must not stop us."""
    with suppress(ImportError, AttributeError, TypeError):
        import_module(".inference.pipeline", __name__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    if name in ("PackedDecisionModel", "train") or (name == "Predictor" and "torch" in sys.modules):
        _register_with_pipeline()
    elif name == "Predictor":  # which must not import torch for an export
        import_module("wrapt").register_post_import_hook(_register_with_pipeline, "transformers.pipelines")
    return found


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
