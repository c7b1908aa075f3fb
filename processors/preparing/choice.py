"""Which processor goes with a backbone's name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from jev_dataset.errors import setting
from jev_dataset.io.outputs import PathLike
from jev_dataset.keywords import pick
from jev_dataset.reader import Reader

from .. import methods
from ..backbones.kinds import Kind, kind_of
from ..encoding.mapped import load_tokenizer
from ..options import LOCAL, Hub, TokenizingOptions
from ..processor import JevProcessor, ProcessorOptions
from ..tokenization.byte import ByteTokenizer
from ..tokenization.restricted import GPT2, RestrictedBPETokenizer

TINY = "tiny"


def _small_tokenizer(name: str, fitted_on: Sequence[Reader], hub: Hub = LOCAL) -> PreTrainedTokenizerBase:
    kind, _, rest = name.partition(":")
    if kind == "bytes":
        return ByteTokenizer()
    if kind != "bpe":
        return load_tokenizer(name, hub)
    size, _, base = rest.partition(":")
    if size and not size.isdigit():
        raise ValueError(f"expected bpe:SIZE or bpe:SIZE:BASE, not {name!r}")
    parts = {
        str(number): reader.load("train" if "train" in reader.splits else None, streaming=True)
        for number, reader in enumerate(fitted_on)
    }
    return RestrictedBPETokenizer.from_dataset(
        parts, int(size or 4096), load_tokenizer(base or GPT2, hub if base else replace(hub, revision=None))
    )


def processor_for(
    backbone: PathLike, fitted_on: Sequence[Reader], tokenizer: str | None, options: ProcessorOptions
) -> JevProcessor:
    """Return the processor of a backbone or a trained model.

    Args:
        tokenizer: For "tiny": "bytes", a name, or "bpe:SIZE[:BASE]", which is fitted on the given data.
    """
    hub = Hub.of(options)
    if backbone != TINY:
        if tokenizer is not None:
            raise ValueError(
                f"{setting('tokenizer')} goes with {setting('backbone', TINY)}; a pretrained backbone needs its own"
            )
        if kind_of(backbone, hub) is Kind.DECISION_MODEL:
            return JevProcessor.from_pretrained(backbone, **options)
        return JevProcessor.from_backbone(backbone, **options)
    if options.keys() & {"query_prompt", "document_prompt"}:
        raise ValueError(f"{setting('query_prompt')} and {setting('document_prompt')} are for a sentence encoder")
    settings: dict[str, Any] = {name: value for name, value in options.items() if name not in vars(hub)}
    # From scratch, a decoder stays at chance on choices whose options come in sequence and in a new order each epoch.
    settings.setdefault("option_layout", methods.general_layout(isolates_options=True))
    return JevProcessor(_small_tokenizer(tokenizer or "bytes", fitted_on, hub), **settings)


def processor_of(backbone: PathLike, reader: Reader, options: TokenizingOptions) -> JevProcessor:
    """Return the processor that a function's keywords ask for."""
    chosen = pick(ProcessorOptions, {**options, "tokenizer": None})
    return processor_for(backbone, [reader], options.get("tokenizer"), chosen)
