"""What FSDP2 needs to run our model rightly."""

import dataclasses

import torch
from transformers import Trainer

from jev_dataset.errors import setting, warn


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
