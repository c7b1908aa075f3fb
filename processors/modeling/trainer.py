"""What the stock `Trainer` would get wrong without a word: it would hang, or keep the worst checkpoint."""

import inspect
from operator import itemgetter

from accelerate.state import AcceleratorState, DistributedType, is_initialized
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import default_compute_objective

from jev_dataset.errors import setting, warn

LOWER_IS_BETTER = ("nll", "brier", "ece", "mae", "rps")
HIGHER_IS_BETTER = ("accuracy", "macro_f1", "f1")


def refuse_untested_engine(uses_deepspeed: bool, fsdp_version: int | None) -> None:
    """Refuse the engines under which ranks whose batches take different numbers of passes would wait for ever."""
    if uses_deepspeed or fsdp_version == 1:
        engine = "DeepSpeed" if uses_deepspeed else "FSDP1"
        raise ValueError(f"{engine} is not supported, since it may hang; use DDP, or FSDP2 with fsdp_config version 2")


def check_engine() -> None:
    """Check the engine that accelerate runs in this process, if it runs one."""
    if is_initialized():
        state = AcceleratorState()
        fsdp_version = state.fsdp_plugin.fsdp_version if state.distributed_type == DistributedType.FSDP else None
        refuse_untested_engine(state.distributed_type == DistributedType.DEEPSPEED, fsdp_version)


def data_parallel_refused(gpus: int, program: str) -> ValueError:
    """Return the error for `DataParallel`, whose replicas would run the first GPU's kernels."""
    launch = f"torchrun --nproc-per-node {gpus} {program}"
    return ValueError(f"several GPUs need a process each: run `{launch}`, or use one with CUDA_VISIBLE_DEVICES=0")


def best_metric(arguments: TrainingArguments) -> str:
    """Return the metric that chooses the best checkpoint, without the name of its data set; or empty."""
    given = arguments.metric_for_best_model or ""
    return "macro_f1" if f"_{given}".endswith("_macro_f1") else given.rpartition("_")[2]


def set_metric_direction(arguments: TrainingArguments, quietly: bool = False) -> None:
    """Make `Trainer` keep the best checkpoint, and not the worst.

    `TrainingArguments` takes any metric whose name does not end in "loss" for one to maximise.
    """
    if best_metric(arguments) in LOWER_IS_BETTER and arguments.greater_is_better:
        arguments.greater_is_better = False
        if not quietly:
            warn(f"A lower {best_metric(arguments)} is better, so {setting('greater_is_better')} was set to false.")


def correct_calling_trainer() -> TrainingArguments | None:
    """Put right how the `Trainer` that called `compute_metrics` ranks its metrics, and return its arguments.

    A search for hyperparameters gets the NLL to lower or the accuracy to raise, since its default adds up all metrics.
    `Trainer` shows that objective to no callback, so this is the one place that looks at the call stack.
    """
    trainer = None
    direction = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            trainer = frame.f_locals["self"]
            direction = frame.f_locals.get("direction", direction)
    if trainer is None:
        return None
    set_metric_direction(trainer.args)
    if getattr(trainer, "compute_objective", None) is default_compute_objective:
        trainer.compute_objective = itemgetter("eval_accuracy" if direction == "maximize" else "eval_nll")
    return trainer.args
