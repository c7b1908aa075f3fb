"""Tells a checkpoint whose own head says how well one text follows from another."""

import os
from typing import TYPE_CHECKING

from jev_dataset.io.outputs import PathLike

from ...backbones.errors import UnsupportedBackbone
from ...backbones.files import find_file, read_json, reading
from ...backbones.foreign import cross_encoder_settings
from ...options import Hub

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def entailment_class(config: "PreTrainedConfig") -> int | None:
    """Return the class that means entailment, which for a reranker is its only one. None means that there is none."""
    if config.num_labels == 1:
        return 0
    return next((int(index) for index, name in config.id2label.items() if name.lower().startswith("entail")), None)


def saved_classes(name: PathLike, hub: Hub) -> "PreTrainedConfig | None":
    """Return a config with the classes of `name`, if it was saved as a sequence classifier."""
    from transformers import PreTrainedConfig  # it imports torch, which an export does without

    path = find_file(name, "config.json", hub) if os.fspath(name) else None
    if path is None:
        return None
    with reading(path) as saved:
        if not any(kind.endswith("ForSequenceClassification") for kind in saved.get("architectures") or ()):
            return None
        return PreTrainedConfig(**{key: saved[key] for key in ("id2label", "num_labels") if saved.get(key)})


def scores_pairs(name: PathLike, hub: Hub) -> bool:
    """Tell whether `name` was saved as an NLI model, a zero-shot classifier or a reranker."""
    classes = saved_classes(name, hub)
    return classes is not None and entailment_class(classes) is not None


def default_prompt(name: PathLike, tokenizer: "PreTrainedTokenizerBase", hub: Hub) -> str:
    """Return what `CrossEncoder` puts before a pair's first text. Refuse a model whose pairs it changes otherwise.

    An NLI model may have merely inherited a chat template. That one has no place for a query, and is not used.
    """
    settings = cross_encoder_settings(name, hub)
    if settings:
        module = read_json(name, "sentence_bert_config.json", hub)
        changes = [key for key in ("do_lower_case", "processing_kwargs") if module.get(key)]
        has_template = "message" in module.get("modality_config", ())
    else:
        changes = []
        is_reranker = getattr(saved_classes(name, hub), "num_labels", None) == 1
        has_template = bool(tokenizer.chat_template) and (is_reranker or "query" in str(tokenizer.chat_template))
    if has_template or changes:
        cause = "a chat template" if has_template else f"`{changes[0]}` in sentence_bert_config.json"
        raise UnsupportedBackbone(f"{name} reads its pairs through {cause}, and this layout gives it plain pairs")
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
