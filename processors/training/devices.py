"""What a run needs on accelerators: the tokens that a step can take, and FSDP2's settings. No GPU has checked them."""

import dataclasses

import torch
from transformers import PreTrainedConfig, Trainer, TrainingArguments

from jev_dataset.errors import setting, warn

from ..model import PackedDecisionModel

_FEWEST = 256
_MOST = 16384
_ON_CPU = 2048
_USABLE = 0.85
_MARGIN = 1.25
_RESERVED = 1 << 30  # bytes for the libraries' workspaces, and for a chunk of the vocabulary's logits


def _activations(config: PreTrainedConfig, checkpointing: bool) -> float:
    """Count the numbers that the backward pass keeps for each token."""
    width = config.hidden_size
    layers = getattr(config, "num_hidden_layers", 1)
    attention = max(width, getattr(config, "num_attention_heads", 0) * (getattr(config, "head_dim", 0) or 0))
    experts = (getattr(config, "num_experts_per_tok", 0) or 0) * (getattr(config, "moe_intermediate_size", 0) or 0)
    inner = getattr(config, "intermediate_size", None)
    layer = 10 * width + 4 * attention + 3 * max(experts, inner if isinstance(inner, int) else 4 * width)
    return _MARGIN * (layer + layers * width if checkpointing else layers * layer)


def _room(model: PackedDecisionModel, arguments: TrainingArguments) -> float:
    """Return bytes left beside the weights, gradients and Adam's two moments.

    Ranks must agree, so they go by the total.
    """
    free, total = torch.cuda.mem_get_info(arguments.device)
    weights = [(parameter.numel() * parameter.element_size(), parameter) for parameter in model.parameters()]
    if arguments.world_size == 1:
        total = free + sum(size for size, is_trained in weights if is_trained.device.type == "cuda")
    held = sum(size * (4 if is_trained.requires_grad else 1) for size, is_trained in weights)
    return _USABLE * total - _RESERVED - held / (arguments.world_size if arguments.fsdp else 1)


def tokens_that_fit(model: PackedDecisionModel, arguments: TrainingArguments) -> int:
    if arguments.device.type != "cuda":
        return _ON_CPU if arguments.device.type == "cpu" else 2 * _ON_CPU
    # Under mixed precision the residual stream and the norms stay fp32.
    size = 3 if arguments.bf16 or arguments.fp16 else 4
    a_token = size * _activations(model.config.text_config.get_text_config(), arguments.gradient_checkpointing)
    fitting = _room(model, arguments) / a_token / arguments.per_device_train_batch_size
    return min(_MOST, 1 << int(max(_FEWEST, fitting)).bit_length() - 1)


def _gather(module: torch.nn.Module, _: object) -> None:
    """Gather a sharded layer's weights. torch 2.9 forgets to gather a layer that it recomputes for one of several
    forward passes.
    """
    if callable(unshard := getattr(module, "unshard", None)):
        unshard()


def adjust_fsdp(trainer: Trainer) -> None:
    state = trainer.accelerator.state
    if trainer.args.fsdp and not trainer.is_fsdp_enabled and trainer.args.process_index == 0:
        warn(f"accelerate shards only across several GPUs, so {setting('fsdp')} has no effect here.")
    if not trainer.is_fsdp_enabled:
        return
    for module in trainer.model.modules():  # accelerate has yet to choose which of them it shards
        module.register_forward_pre_hook(_gather)
    policy = state.fsdp_plugin.mixed_precision_policy
    if policy is not None and hasattr(policy, "cast_forward_inputs"):
        # Mixed precision would round the targets to 16 bits on their way in, and the logits on their way out.
        state.fsdp_plugin.mixed_precision_policy = dataclasses.replace(
            policy, cast_forward_inputs=False, output_dtype=None
        )
