"""What a backbone's config says about how it attends and how far its positions go."""

import re
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from jev_dataset.errors import setting

from .backbones import UnsupportedBackbone, check_config, refuse_foreign, refuse_static_embeddings
from .options import LOCAL, Hub

WINDOWED = "sliding_attention"
_MASKABLE_LAYERS = {"full_attention", WINDOWED, "attention"}
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
_UNDERSTOOD = {"sliding_window", "use_sliding_window", "max_window_layers", "sliding_window_pattern"}
# Settings that make attention depend on a token's index in the pack, or mix tokens outside attention. Some act only
# at distances that a short probe does not reach.
_BY_INDEX = re.compile(
    r"window|alibi|relative_attention|attention_chunk|attn_temperature|index_topk|block_size|sparse_att"
    r"|conv_kernel|d_conv|state_size"
)


class Traits(NamedTuple):
    """Whether a backbone attends both ways, whether it takes a mask, and how many positions it has."""

    two_way: bool
    takes_mask: bool
    positions: int | None


def is_two_way(config: PreTrainedConfig) -> bool:
    if getattr(config, "is_causal", None) is False or getattr(config, "use_bidirectional_attention", None) in (
        True,
        "all",
    ):
        return True
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)


def layer_types(config: PreTrainedConfig) -> list[str] | None:
    return next((list(value) for name in _LAYER_LISTS if (value := getattr(config, name, None))), None)


def window_of(config: PreTrainedConfig) -> int | None:
    types = layer_types(config)
    if types is not None and WINDOWED not in types:
        return None
    return getattr(config, "sliding_window", None) or None


def why_no_mask(config: PreTrainedConfig) -> str | None:
    """Return the setting that rules out isolation by a mask, if there is one."""
    if others := set(layer_types(config) or []) - _MASKABLE_LAYERS:
        return f"layers of type {', '.join(sorted(others))}"
    for key, value in config.to_dict().items():
        if isinstance(value, dict) and value.get("alibi"):
            return f"{key}.alibi"
        if value and key.lstrip("_") not in _UNDERSTOOD and _BY_INDEX.search(key):
            return f"{key} = {value}"
    return None


def is_hybrid(config: PreTrainedConfig) -> bool:
    """Tell whether a backbone has full attention beside delta-rule or convolution layers.

    Mamba's layers do not go on from a cache rightly.
    """
    kinds = set(layer_types(config) or [])
    has_mamba = any(re.search("d_state|state_size", key) for key in config.to_dict())
    return (
        bool(kinds - {"full_attention"}) and kinds <= {"full_attention", "linear_attention", "conv"} and not has_mamba
    )


def position_offset(backbone: PreTrainedModel) -> int:
    """Return the backbone's first position.

    RoBERTa and its kin keep the first rows of their position table for padding.
    """
    for name, module in backbone.named_modules():
        if name.endswith("position_embeddings") and (padding := getattr(module, "padding_idx", None)) is not None:
            return padding + 1
    return 0


def position_limit(config: PreTrainedConfig, offset: int = 0) -> int | None:
    """Return how many positions a question may use. Dynamic RoPE changes every token's angles past its threshold."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if settings.get("rope_type") in ("dynamic", "longrope"):
            name = "original_max_position_embeddings"
            limits += [settings.get(name), getattr(config, name, None)]
    known = [limit for limit in limits if isinstance(limit, int) and limit > 0]
    return min(known) - offset if known else None


def text_config(name: str, hub: Hub = LOCAL) -> PreTrainedConfig:
    if check_config(name, hub) in (None, "model2vec"):  # say what it is, if it is no transformers model
        refuse_foreign(name, hub)
        refuse_static_embeddings(name, hub)
    config = AutoConfig.from_pretrained(name, **hub.keywords())
    if config.model_type == "jev_packed":
        raise UnsupportedBackbone(f"{name} is already a decision model; continue from it with {setting('init_from')}")
    is_classifier = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ())
    if config.is_encoder_decoder and not is_classifier:
        raise UnsupportedBackbone(f"{name} is an encoder-decoder model; use an encoder or a decoder")
    return config.get_text_config()


def describe(name: str, hub: Hub = LOCAL) -> Traits:
    config = text_config(name, hub)
    if config.is_encoder_decoder or not is_two_way(config):
        return Traits(False, not why_no_mask(config), position_limit(config))
    with torch.device("meta"):
        empty = AutoModel.from_config(config, trust_remote_code=bool(hub.trust_remote_code))
    return Traits(True, not why_no_mask(config), position_limit(config, position_offset(empty)))
