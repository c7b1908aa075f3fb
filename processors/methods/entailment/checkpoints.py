"""Tells a checkpoint whose own head says how well one text follows from another."""

import os

from transformers import PreTrainedConfig

from jev_dataset.io.outputs import PathLike

from ...backbones.files import find_file, reading
from ...options import Hub


def entailment_class(config: PreTrainedConfig) -> int | None:
    """Return the class that means entailment, which for a reranker is its only one. None means that there is none."""
    if config.num_labels == 1:
        return 0
    return next((int(index) for index, name in config.id2label.items() if name.lower().startswith("entail")), None)


def scores_pairs(name: PathLike, hub: Hub) -> bool:
    """Tell whether `name` was saved as an NLI model, a zero-shot classifier or a reranker."""
    path = find_file(name, "config.json", hub) if os.fspath(name) else None
    if path is None:
        return False
    with reading(path) as saved:
        if not any(kind.endswith("ForSequenceClassification") for kind in saved.get("architectures") or ()):
            return False
        return entailment_class(PreTrainedConfig(id2label=saved.get("id2label"))) is not None
