"""The backbone "tiny": a small decoder to train from scratch."""

from collections.abc import Mapping

from transformers import AutoModel, LlamaConfig, PreTrainedModel

from ..processor import JevProcessor


def tiny_backbone(processor: JevProcessor, options: Mapping[str, object]) -> PreTrainedModel:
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
