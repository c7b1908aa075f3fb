"""Runs several `jev-dataset` commands in one launch, which saves each rank its imports.

`CALLS` is a JSON list of argument lists. With `DIE_AT`, every rank of the last one is killed at that step.
"""

import gc
import json
import os
import signal
from pathlib import Path

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from transformers import Trainer

from processors import JevProcessor
from processors.attention import per_question as rows
from processors.attention import recurrent
from processors.cli.main import main
from processors.training import devices, setup

from . import custom

encode_batch, training_step = JevProcessor.encode_batch, Trainer.training_step


def counting(self, batch, indices=None):
    with Path("encoded.log").open("a") as log:
        log.write(f"{calls[0][calls[0].index('-o') + 1]} {len(batch)}\n")
    return encode_batch(self, batch, indices)


def dying(self, *args):
    if len(calls) == 1 and str(self.state.global_step) == os.environ.get("DIE_AT"):
        self.accelerator.wait_for_everyone()
        os.kill(os.getpid(), signal.SIGKILL)
    return training_step(self, *args)


def shard_on_cpus(trainer):
    """torch shards on CPUs too, but there accelerate would run DDP instead."""
    state = trainer.accelerator.state
    if trainer.args.fsdp:
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        trainer.is_fsdp_enabled = True
    devices.adjust_fsdp(trainer)


if __name__ == "__main__":
    setup.adjust_fsdp = shard_on_cpus
    # transformers 5.17 loads a CPU rank's optimizer onto the device "cpu:0", which `torch.load` does not know.
    torch.serialization.register_package(99, lambda _: None, lambda data, tag: data if tag[:4] == "cpu:" else None)
    calls = json.loads(os.environ["CALLS"])
    JevProcessor.encode_batch, Trainer.training_step = counting, dying
    rows.CHUNK_TOKENS = 60  # so that ranks need different numbers of chunks
    recurrent.call_cost = lambda device: 0  # so that even short states are shared
    gc.freeze()
    while calls:
        assert (custom.run(calls[0][2], 1, 2) if calls[0][0] == "custom" else main(calls[0])) in (0, None)
        calls.pop(0)
        AcceleratorState._reset_state()
