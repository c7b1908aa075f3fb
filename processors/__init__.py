"""Encoding, training, evaluating and answering. Each name is imported on first use, so importing this is quick."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backbones import UnsupportedBackbone as UnsupportedBackbone
    from .collator import JevCollator as JevCollator
    from .deploy.export import export as export
    from .deploy.serve import serve as serve
    from .encoding.completion import CompletionProcessor as CompletionProcessor
    from .encoding.small_tokenizers import ByteTokenizer as ByteTokenizer
    from .encoding.small_tokenizers import RestrictedBPETokenizer as RestrictedBPETokenizer
    from .encoding.stats import TokenStats as TokenStats
    from .evaluation.calibration import calibrate as calibrate
    from .evaluation.drift import drift as drift
    from .evaluation.evaluate import evaluate as evaluate
    from .evaluation.metrics import compute_metrics as compute_metrics
    from .evaluation.renaming import rename as rename
    from .evaluation.review import review as review
    from .inference.inspection import check_backbone as check_backbone
    from .inference.inspection import show as show
    from .inference.inspection import stats as stats
    from .inference.label import label as label
    from .inference.predict import predict as predict
    from .methods.pointer.importing import import_checkpoint as import_checkpoint
    from .model import PackedDecisionModel as PackedDecisionModel
    from .modeling.output import by_question as by_question
    from .packing import pack as pack
    from .predictor import Predictor as Predictor
    from .preparing import encode as encode
    from .processor import JevProcessor as JevProcessor
    from .training.run import train as train
    from .tuning import add_lora as add_lora
    from .tuning import fit_head as fit_head

_HOMES = {
    "ByteTokenizer": "encoding.small_tokenizers",
    "CompletionProcessor": "encoding.completion",
    "JevCollator": "collator",
    "JevProcessor": "processor",
    "PackedDecisionModel": "model",
    "Predictor": "predictor",
    "RestrictedBPETokenizer": "encoding.small_tokenizers",
    "TokenStats": "encoding.stats",
    "UnsupportedBackbone": "backbones",
    "add_lora": "tuning",
    "by_question": "modeling.output",
    "calibrate": "evaluation.calibration",
    "check_backbone": "inference.inspection",
    "compute_metrics": "evaluation.metrics",
    "drift": "evaluation.drift",
    "encode": "preparing",
    "evaluate": "evaluation.evaluate",
    "export": "deploy.export",
    "fit_head": "tuning",
    "import_checkpoint": "methods.pointer.importing",
    "label": "inference.label",
    "pack": "packing",
    "predict": "inference.predict",
    "rename": "evaluation.renaming",
    "review": "evaluation.review",
    "serve": "deploy.serve",
    "show": "inference.inspection",
    "stats": "inference.inspection",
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
