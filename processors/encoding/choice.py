"""Which processor goes with a backbone's name."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike
from jev_dataset.reader import Reader

from ..backbones.files import HUB_OPTIONS, hub_options
from ..backbones.kinds import Kind, kind_of
from ..layouts.base import Isolated
from ..tokenization.byte import ByteTokenizer
from ..tokenization.restricted import RestrictedBPETokenizer
from .jev import JevProcessor
from .mapped import load_tokenizer

TINY = "tiny"


def _small_tokenizer(name: str, fitted_on: Sequence[Reader], **hub: Any) -> PreTrainedTokenizerBase:
    kind, _, rest = name.partition(":")
    if kind == "bytes":
        return ByteTokenizer()
    if kind != "bpe":
        return load_tokenizer(name, **hub)
    size, _, base = rest.partition(":")
    if size and not size.isdigit():
        raise ValueError(f"expected bpe:SIZE or bpe:SIZE:BASE, not {name!r}")
    parts = {
        str(number): reader.load("train" if "train" in reader.splits else None, streaming=True)
        for number, reader in enumerate(fitted_on)
    }
    return RestrictedBPETokenizer.from_dataset(parts, int(size or 4096), **({"base": base} if base else {}))


def processor_for(
    backbone: PathLike, fitted_on: Sequence[Reader], tokenizer: str | None = None, **options: Any
) -> JevProcessor:
    """The processor of a backbone or a trained model. `options` are its settings, and Hub options.

    Args:
        tokenizer: For "tiny": "bytes", a name, or "bpe:SIZE[:BASE]", which is fitted on the given data.
    """
    if backbone != TINY:
        if tokenizer is not None:
            raise ValueError(
                f"{setting('tokenizer')} goes with {setting('backbone', TINY)}; a pretrained backbone needs its own"
            )
        if kind_of(backbone, **options) is Kind.DECISION_MODEL:
            return JevProcessor.from_pretrained(backbone, **options)
        return JevProcessor.from_backbone(backbone, **options)
    chosen = _small_tokenizer(tokenizer or "bytes", fitted_on, **hub_options(**options))
    settings = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    # From scratch, a decoder stays at chance on choices whose options come in sequence and in a new order each epoch.
    return JevProcessor(chosen, **{"option_layout": Isolated.name, **settings})
