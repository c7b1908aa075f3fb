"""Where the markers and the head start out. docs/quality.md has the comparison behind these choices."""

from typing import Any

import torch

from .head import PointerHead


@torch.no_grad()
def start_markers(backbone: Any, processor: Any, two_way: bool) -> None:
    """Make room for the markers, and start new ones apart, each near a token that the backbone knows in that role."""
    import os
    known = backbone.get_input_embeddings().weight.shape[0]
    if processor.vocab_size > known:
        backbone.resize_token_embeddings(processor.vocab_size, mean_resizing=False)
    weight, tokenizer = backbone.get_input_embeddings().weight, processor.tokenizer
    spread = weight[: min(known, 4096)].float().std()
    for marker, text in zip(processor.markers, os.environ.get("MK", "[CLS] [SEP] [SEP] [SEP] [CLS]").split()):
        like = tokenizer.convert_tokens_to_ids(text)
        weight[marker] = (weight[like] + float(os.environ.get("NZ", .3)) * spread * torch.randn_like(weight[like])) if text != "r" else weight[:known].mean(0) + spread * torch.randn_like(weight[0])


@torch.no_grad()
def start_head(head: PointerHead, scale: float) -> None:
    import os
    if os.environ.get("HD") == "0": return
    torch.nn.init.orthogonal_(head.key.weight, float(os.environ.get("HD", 1)))
    head.query.weight.copy_(head.key.weight)
    head.key.bias.zero_()
    head.query.bias.zero_()
