"""Encoding, batching, the model and its answers. Each name is imported on first use, so importing this is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backbones import UnsupportedBackbone
    from .batching.packing import pack
    from .collator import JevCollator
    from .encoding.completion import CompletionProcessor
    from .encoding.jev import JevProcessor
    from .encoding.stats import TokenStats
    from .evaluation.metrics import compute_metrics
    from .modeling.adapters import add_lora
    from .pipeline import PackedDecisionModel, Predictor
    from .tokenization.byte import ByteTokenizer
    from .tokenization.restricted import RestrictedBPETokenizer

# The model and the predictor come by way of `pipeline`, whose import makes `pipeline("decision")` know them.
_HOMES = {
    "ByteTokenizer": "tokenization.byte",
    "CompletionProcessor": "encoding.completion",
    "JevCollator": "collator",
    "JevProcessor": "encoding.jev",
    "PackedDecisionModel": "pipeline",
    "Predictor": "pipeline",
    "RestrictedBPETokenizer": "tokenization.restricted",
    "TokenStats": "encoding.stats",
    "UnsupportedBackbone": "backbones",
    "add_lora": "modeling.adapters",
    "compute_metrics": "evaluation.metrics",
    "pack": "batching.packing",
}
__all__ = [
    "ByteTokenizer", "CompletionProcessor", "JevCollator", "JevProcessor", "PackedDecisionModel", "Predictor",
    "RestrictedBPETokenizer", "TokenStats", "UnsupportedBackbone", "add_lora", "compute_metrics", "pack",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
