"""What Trainer and accelerate need to run several ranks rightly, on CPUs too."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from transformers import Trainer, TrainingArguments


@contextlib.contextmanager
def resuming_on_cpu_ranks(arguments: TrainingArguments) -> Iterator[None]:
    """transformers 5.17 loads a CPU rank's optimizer onto the device "cpu:0", which `torch.load` does not know."""
    if not (arguments.resume_from_checkpoint and arguments.world_size > 1 and arguments.device.type == "cpu"):
        yield
        return
    before = list(torch.serialization._package_registry)
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, tag: storage if tag.startswith("cpu:") else None
    )
    try:
        yield
    finally:
        torch.serialization._package_registry[:] = before


def _gather(module: torch.nn.Module, _: object) -> None:
    """torch 2.9 forgets to gather a layer that it recomputes for one of several forward passes."""
    if callable(unshard := getattr(module, "unshard", None)):
        unshard()


def adjust_fsdp(trainer: Trainer) -> None:
    state = trainer.accelerator.state
    if trainer.args.fsdp and not trainer.is_fsdp_enabled and state.num_processes > 1 and state.device.type == "cpu":
        # torch shards on CPUs too, but there accelerate would run DDP instead, without a word.
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        trainer.is_fsdp_enabled = True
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
