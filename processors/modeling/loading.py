"""Loads a backbone's text model, with a CPU's quickest kernels. It reads no pickle, and no remote code unasked."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from jev_dataset.io.outputs import PathLike

from .. import traits
from ..backbones import UnsupportedBackbone, commit_of
from ..options import Hub, Loading
from .configuration import PackedDecisionConfig, RemoteCode

_WORTHWHILE = 256  # narrower layers gain less than the change costs


def has_quick_bf16(width: int) -> bool:
    """Tell whether this CPU multiplies bf16 natively, and a backbone is wide enough to gain. Emulated bf16 is slow."""
    return width >= _WORTHWHILE and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class Linear(nn.Linear):
    """Goes through oneDNN whenever no gradient is needed. That is still fp32 throughout."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        plain = inputs.device.type == "cpu" and inputs.dtype == self.weight.dtype == torch.float32
        watched = torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not plain or watched or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled:
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def _gains_from_onednn() -> bool:
    """Tell whether oneDNN would be quicker.

    On Intel's CPUs, the default kernel is the quicker one. Older releases of torch cannot name the CPU.
    """
    intel = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return not intel and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_quickest_fp32(backbone: nn.Module) -> None:
    """Replace the wide linear layers with ours, which share their parameters. One that is wrapped stays."""
    for name, layer in list(backbone.named_modules()) if _gains_from_onednn() else ():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _WORTHWHILE and "forward" not in vars(layer):
            quick = Linear(layer.in_features, layer.out_features, device="meta")
            quick.weight = layer.weight
            quick.bias = layer.bias
            vars(quick)["_is_hf_initialized"] = getattr(layer, "_is_hf_initialized", False)
            backbone.set_submodule(name, quick.train(layer.training))


def text_model(model: PreTrainedModel) -> PreTrainedModel:
    if model.config.is_encoder_decoder:
        raise UnsupportedBackbone(f"{model.config.model_type} is an encoder-decoder model; use an encoder or a decoder")
    # Some language models name an attribute that they lack as their base.
    model = (
        getattr(model, "model", model) if model.base_model is model and hasattr(model, "lm_head") else model.base_model
    )
    wanted = model.config.get_text_config()
    if wanted is model.config:
        return model
    for module in model.modules():
        if type(getattr(module, "config", None)) is type(wanted) and hasattr(module, "base_model"):
            return module.base_model
    raise UnsupportedBackbone(f"{model.config.model_type} has no text model that runs on its own")


def refuse_missing(name: PathLike, missing: Iterable[str], reads_pooler: bool = False) -> None:
    """Refuse a checkpoint that lacks weights. transformers would give a tensor that the checkpoint lacks random values.

    Only a classifier reads its pooler.
    """
    if lacking := sorted(key for key in missing if reads_pooler or "pooler" not in key):
        raise UnsupportedBackbone(f"{name} is not whole: it lacks {lacking[0]}" + " and more" * (len(lacking) > 1))


def refuse_rounded_keys(name: PathLike, head: torch.nn.Module) -> None:
    """Refuse a head whose keys were rounded.

    A head finds its learnt options by 64-bit keys, and no such key survives a trip through a float.
    """
    keys = dict(head.named_buffers()).get("keys")
    if keys is not None and len(keys) > 1 and not keys.is_meta and not (keys % (1 << 16)).any():
        advice = "save it again from the model that it came from"
        raise ValueError(f"{name} has lost its learnt options, since it was saved in half precision; {advice}")


def _loader(auto_class: Any, config: PreTrainedConfig) -> Any:
    """Return the class that loads a checkpoint. A language model may be published only within a multimodal one."""
    is_within = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if auto_class is AutoModelForCausalLM and is_within else auto_class


def parameter_count(name: str, hub: Hub) -> int:
    """Return the size of a language model, without reading its weights."""
    config = AutoConfig.from_pretrained(name, **hub.keywords())
    with torch.device("meta"):
        empty = _loader(AutoModelForCausalLM, config).from_config(config, trust_remote_code=bool(hub.trust_remote_code))
    return empty.num_parameters()


def load_backbone(
    source: PathLike | PreTrainedModel, auto_class: Any, loading: Loading
) -> tuple[PreTrainedModel, RemoteCode | None]:
    """Return the text model, or the whole model where its head answers, and the origin of any remote code."""
    options = loading.keywords()
    if isinstance(source, str | os.PathLike):
        if "flash" in str(options.get("attn_implementation")):
            raise UnsupportedBackbone("flash attention cannot take the mask that isolates questions; use sdpa")
        name = source
        config = traits.text_config(os.fspath(source), loading.hub)
        if auto_class is AutoModelForCausalLM and traits.is_two_way(config):
            raise UnsupportedBackbone(f"{name} is an encoder, and this layout takes a causal language model")
        defaults = {"dtype": torch.float32, "trust_remote_code": False, "use_safetensors": True}
        loader = _loader(auto_class, AutoConfig.from_pretrained(name, **loading.hub.keywords()))
        source, report = loader.from_pretrained(name, **defaults | options, output_loading_info=True)
        used = set(map(id, (text_model(source) if auto_class is AutoModel else source).parameters()))
        use_quickest_fp32(source)
        read = {key for key, parameter in source.named_parameters() if id(parameter) in used}
        refuse_missing(name, read.intersection(report["missing_keys"]), reads_pooler=auto_class is not AutoModel)
    elif options:
        raise TypeError(f"{', '.join(options)} can only be given with a backbone's name")
    backbone = text_model(source) if auto_class is AutoModel else source
    if auto_class is AutoModelForCausalLM and backbone.get_output_embeddings() is None:
        raise UnsupportedBackbone("this layout takes a model with its own head; load it with AutoModelForCausalLM")
    if type(backbone).__module__.startswith("transformers_modules"):
        place = source.name_or_path
        if os.path.isdir(place):
            return backbone, RemoteCode(name=os.path.abspath(place), revision=None, code_revision=None)
        code = re.search(r"\.([0-9a-f]{40})\.", type(backbone).__module__)  # the module's folder is named after it
        return backbone, RemoteCode(
            name=place, revision=commit_of(place, loading.hub), code_revision=code[1] if code else None
        )
    if type(backbone.config) not in MODEL_MAPPING:
        raise UnsupportedBackbone(f"AutoModel does not know {backbone.config.model_type}, so it could not be reloaded")
    return backbone, None


def freeze_pooler(backbone: PreTrainedModel) -> None:
    """Freeze a bare backbone's pooler. It feeds nothing, and DDP would wait for its gradients."""
    if backbone.base_model is backbone and getattr(backbone, "pooler", None) is not None:
        backbone.pooler.requires_grad_(False)


def _code_revision(origin: RemoteCode) -> str | None:
    return origin.get("code_revision") or origin["revision"]


def empty_backbone(config: PackedDecisionConfig, attention: str | None, auto_class: Any) -> PreTrainedModel:
    """Return a saved model's backbone, before its weights.

    A remote one has a `text_config` only once the user trusts it.
    """
    if config.text_config is None:
        raise ValueError("this model's backbone has code of its own; load it with trust_remote_code=True")
    remote = {}
    if config.remote_code and type(config.text_config) not in MODEL_MAPPING:
        remote = {"trust_remote_code": True, "code_revision": _code_revision(config.remote_code)}
    loader = _loader(auto_class, config.text_config)
    backbone = loader.from_config(config.text_config, attn_implementation=attention, **remote)
    use_quickest_fp32(backbone)
    return backbone


def resolve_remote_config(name: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """Put a remote backbone's real config in `options`, if the user trusts its code."""
    if not options.get("trust_remote_code"):
        return
    hub = Hub.of(options)
    config = options.get("config") or PackedDecisionConfig.from_pretrained(name, **hub.location())
    if config.remote_text_config is not None:
        origin = config.remote_code
        kind = AutoConfig.from_pretrained(
            origin["name"], code_revision=_code_revision(origin), **Loading(hub).at(origin["revision"]).keywords()
        )
        config.text_config = type(kind.get_text_config()).from_dict(config.remote_text_config)
        config.text_config.name_or_path = origin["name"]
        config.remote_text_config = None
        options["config"] = config


def unmap(model: torch.nn.Module) -> None:
    """Copy the weights into memory.

    Loaded weights are views of their file, and Windows cannot replace a file that is mapped.
    """
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.clone() if parameter.device.type == "cpu" else parameter.data
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.clone())


def share_weights_like(directory: PathLike, config_name: str) -> None:
    """Make the weights as readable as the config. safetensors makes its files private.

    The config beside them has the permissions that the umask asks for.
    """
    config = Path(directory, config_name)
    for path in Path(directory).iterdir() if config.exists() else ():
        if re.fullmatch(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors", path.name):
            shutil.copymode(config, path)
