"""Chooses a run's layout from its backbone and its records."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..backbones.config import UnsupportedBackbone, describe
from ..backbones.files import find_file
from ..backbones.sentences import read_sentence_encoder
from ..encoding.choice import TINY
from ..encoding.columns import Columns
from ..encoding.jev import JevProcessor
from ..layouts.options import BiEncoder
from ..layouts.prompts import DEFAULT_PROMPT
from .recipe import Recipe

_MOST_OPTIONS = 0.8  # the share of options that must repeat
_OFTEN, _OFTEN_SHARE = 50, 0.2  # an option repeats if so many records of the sample offer it, or this share of them


def _repeat(samples: Sequence[pa.Table]) -> bool:
    """Whether most options come again and again, under the same instructions. There is a sample for each source."""
    repeating = []
    for sample in samples:
        columns = Columns(sample.set_column(0, "state", pa.nulls(len(sample), pa.string())))
        texts, _, instructions, options = columns.texts(DEFAULT_PROMPT)
        counts = np.unique(np.repeat(instructions, columns.option_counts) * len(texts) + options, return_counts=True)[1]
        repeating.append(counts[counts >= max(2, min(_OFTEN, _OFTEN_SHARE * len(sample)))].sum() / counts.sum())
    return min(repeating) >= _MOST_OPTIONS


def choose_layout(recipe: Recipe, samples: Sequence[pa.Table]) -> tuple[str | None, str]:
    """The layout, or None for the processor's own default; and the reason."""
    if recipe.backbone == TINY or find_file(recipe.start, JevProcessor.file_name, **recipe.hub):
        return None, "it suits this backbone"
    if not describe(recipe.start, **recipe.hub).two_way:
        return None, "the backbone is a decoder"
    if recipe.example:
        return None, "the example shows a shared state; the bi-encoder would be quicker"
    if recipe.loading.get("attn_implementation") == "flex_attention" or recipe.arguments.torch_compile:
        return None, "a bi-encoder's batches have no static shape to compile for"
    if not _repeat(samples):
        return None, "the records have questions of their own"
    try:
        read_sentence_encoder(recipe.start, **recipe.hub)
    except UnsupportedBackbone as error:
        return None, str(error)
    return BiEncoder.name, "the backbone is an encoder and the options repeat, so each text is read only once"
