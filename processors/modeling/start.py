"""Where the markers and the heads start out. docs/quality.md has the comparison behind these choices."""

from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel

from ..backbones.files import find_file
from ..backbones.sentences import SentenceEncoder
from ..encoding.jev import JevProcessor
from .biencoder.head import SimilarityHead
from .biencoder.pooling import PoolingConfig
from .head import PointerHead

# What a decoder's markers start as, in the order of `Markers`. After a comma, it still has the option in mind.
_PUNCTUATION = ("\n", "\n", "\n", ",", ":")
_KEY_SIZE = 0.7  # the root mean square of the head's keys and queries at the start


@torch.no_grad()
def start_markers(backbone: PreTrainedModel, processor: JevProcessor) -> None:
    """Make room for the markers. New ones are spread as widely as real tokens are, or start near a decoder's
    punctuation: at a token that it has never seen, a decoder's hidden state says little of the text before it.
    """
    known = backbone.get_input_embeddings().weight.shape[0]
    if processor.vocab_size > known:
        backbone.resize_token_embeddings(processor.vocab_size, mean_resizing=False)
    weight = backbone.get_input_embeddings().weight
    spread, centre = torch.std_mean(weight[: known : 1 + known // 8192].float(), dim=0)
    for marker, text in zip(processor.markers, _PUNCTUATION, strict=True):
        if marker in processor.new_markers or marker >= known:
            noise, ids = spread * torch.randn_like(centre), processor.plain([text])[0]
            is_familiar = not processor.two_way and len(ids) and ids[-1] != processor.plain.unknown_id
            weight[marker] = weight[ids[-1]] + noise / 20 if is_familiar else centre + noise
    opener = processor.tokenizer.cls_token_id
    if processor.bos_token_id is None and opener is not None and processor.markers.state in processor.new_markers:
        weight[processor.markers.state] = weight[opener]  # BERT has only ever seen [CLS] in the first position


@torch.no_grad()
def start_head(head: PointerHead, backbone: PreTrainedModel, processor: JevProcessor) -> None:
    """Key and query start as one rotation, so a logit starts as a similarity, at the same scale on any backbone."""
    sample = torch.tensor([list(processor.markers)], device=backbone.device)
    asked = backbone.config._attn_implementation
    try:
        # Flex would compile a kernel for this length, and then take every later length to be dynamic.
        backbone.config._attn_implementation = "eager" if asked == "flex_attention" else asked
        size = backbone(input_ids=sample)[0].float().square().mean().sqrt()
    finally:
        backbone.config._attn_implementation = asked
    rotation = torch.nn.init.orthogonal_(torch.empty(head.key.weight.shape))
    rotation *= _KEY_SIZE / float(size) / rotation.norm(dim=1).mean()
    for layer in (head.key, head.query):
        layer.weight.copy_(rotation)
        layer.bias.zero_()


def pooling_of(encoder: SentenceEncoder, processor: JevProcessor) -> PoolingConfig:
    prefixes = [prefix.lower() if encoder.lower_case else prefix for prefix in encoder.prefixes]
    sizes = (len(processor.frame.before) + processor.plain(prefixes)[1]).tolist()
    skipped = [size if prefix and not encoder.pools_prefix else 0 for prefix, size in zip(prefixes, sizes)]
    return PoolingConfig(modes=encoder.pooling, layers=encoder.layers, skipped=skipped, width=encoder.width)


@torch.no_grad()
def start_similarity(head: SimilarityHead, name: str, **hub: Any) -> None:
    """The head starts as the cosine between the encoder's own vectors."""
    head.start()
    for number, layer in enumerate(head.pooling.settings["layers"]):
        if layer["kind"] == "dense":
            for key, values in load_file(str(find_file(name, f"{layer['path']}/model.safetensors", **hub))).items():
                head.pooling.get_buffer(f"{key.removeprefix('linear.')}_{number}").copy_(values)
