"""`--backbone tiny`: a small decoder to train from scratch, and the small tokenizers that go with it."""

from typing import Any

from transformers import AutoModel, LlamaConfig

from ..backbones import find_file
from ..encoding.jev import JevProcessor
from ..encoding.mapped import load_tokenizer
from ..tokenization.byte import ByteTokenizer
from ..tokenization.restricted import RestrictedBPETokenizer

TINY = "tiny"


def make_processor(
    backbone: str, tokenizer: str | None, records: list[Any], options: dict[str, Any], hub: dict[str, Any]
) -> JevProcessor:
    """The processor for a backbone. `tiny` takes `bytes`, `bpe:SIZE[:BASE]` (fitted to `records`) or a name."""
    if backbone != TINY:
        if tokenizer is not None:
            raise ValueError("--tokenizer goes with --backbone tiny; a pretrained backbone needs its own")
        if find_file(backbone, JevProcessor.file_name, hub):
            return JevProcessor.from_pretrained(backbone, **hub, **options)
        return JevProcessor.from_backbone(backbone, **hub, **options)
    kind, _, rest = (tokenizer or "bytes").partition(":")
    if kind == "bytes":
        chosen = ByteTokenizer()
    elif kind == "bpe":
        size, _, base = rest.partition(":")
        if size and not size.isdigit():
            raise ValueError(f"expected bpe:SIZE or bpe:SIZE:BASE, not {tokenizer!r}")
        chosen = RestrictedBPETokenizer.from_dataset(
            dict(enumerate(records)), int(size or 4096), **({"base": base} if base else {})
        )
    else:
        chosen = load_tokenizer(str(tokenizer), **hub)
    # From scratch, a decoder stays at chance on choices whose options come in sequence and in a new order each epoch.
    return JevProcessor(chosen, **{"option_layout": "isolated", **options})


def tiny_backbone(processor: JevProcessor, **options: Any) -> Any:
    config = LlamaConfig(
        vocab_size=processor.vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=processor.settings.max_len,
        bos_token_id=processor.bos_token_id,
        eos_token_id=None,
    )
    return AutoModel.from_config(config, **options)
